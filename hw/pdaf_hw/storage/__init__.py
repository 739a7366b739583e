"""File formats: validated documents, images and sweeps."""
