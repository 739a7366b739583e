"""Capture with a camera on an XY stage."""
