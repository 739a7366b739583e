"""A simulated camera and lens. This module imports nothing, so that the CLI can list its names."""

SCENARIO_NAMES = (
    "walk-in",
    "walk-out",
    "hand-held",
    "crossing",
    "pan",
    "passer-by",
    "occluder",
    "shake",
    "flicker",
    "exposure",
    "drift",
    "horizontal-texture",
)
"""The moving scenes of `pdaf_hw.sim.scenarios`."""
