"""Object detection and localisation."""
