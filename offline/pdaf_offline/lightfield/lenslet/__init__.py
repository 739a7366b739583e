"""Decoding of raw plenoptic images."""
