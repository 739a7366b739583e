"""Cached observation datasets."""
