"""Simulated cases and recorded sweeps."""
