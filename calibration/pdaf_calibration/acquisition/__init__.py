"""Lens positioning and frame capture for calibration."""
