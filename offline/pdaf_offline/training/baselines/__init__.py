"""Training of the published baselines."""
