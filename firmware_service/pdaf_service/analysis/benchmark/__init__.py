"""`pdaf bench`: the per-frame work, timed against a conventional OpenCV pipeline."""
