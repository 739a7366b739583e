"""Object detectors, shared by the daemon and the light-field code."""
