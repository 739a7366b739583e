"""Decoding of sensor buffers."""
