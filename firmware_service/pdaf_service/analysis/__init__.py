"""Measurements and figures that the commands print."""
