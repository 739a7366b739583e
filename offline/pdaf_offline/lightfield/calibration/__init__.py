"""Self-calibration of camera arrays and gantries."""
