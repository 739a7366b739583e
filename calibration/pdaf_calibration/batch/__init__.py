"""The summary of a production batch, from the records of its calibration runs."""
