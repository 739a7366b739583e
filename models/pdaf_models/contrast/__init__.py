"""Contrast metrics and peak estimation."""
