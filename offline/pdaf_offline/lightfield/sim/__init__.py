"""Rendered light fields with known disparity."""
