"""Subject selection, window tracking and subject detection."""
