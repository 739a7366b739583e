"""Digital refocusing and focus measures."""
