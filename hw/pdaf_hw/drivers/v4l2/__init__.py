"""Cameras and lenses through the kernel's V4L2 and media controller interfaces."""
