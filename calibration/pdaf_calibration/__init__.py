"""A camera module's profile, and the procedures that measure it."""
