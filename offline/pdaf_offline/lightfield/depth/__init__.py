"""Disparity from stereo and from defocus."""
