"""Camera, lens and stage drivers."""
