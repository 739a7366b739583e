"""Fits and checks used by several calibration steps."""
