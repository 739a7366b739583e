"""Cameras, lenses, PD layouts, serial framing and the simulated rig."""
