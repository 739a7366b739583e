"""Cameras through picamera2, which is imported on first use."""
