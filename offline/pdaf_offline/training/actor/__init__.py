"""Network, environment and trainer of the default actor."""
