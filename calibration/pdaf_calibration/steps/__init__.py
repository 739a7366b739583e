"""The measurement steps of a calibration."""
