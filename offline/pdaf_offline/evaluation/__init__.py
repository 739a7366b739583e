"""Compares controllers on the same episodes. It imports nothing, so the CLI can list its names."""

PROTOCOL_NAMES = (
    "live",
    "af-net",
    "paper",
    "still",
    "change",
    "blank",
    "timing",
    "motion",
    "faults",
)
FAULT_NAMES = (
    "occluder-leaves",
    "occluder-leaves-triggered",
    "too-near",
    "stripes-too-near",
    "stripes-beyond-limits",
    "lamps",
    "horizontal-texture",
    "scrambled-grid",
    "drifted-infinity",
    "no-pd-pixels",
)
