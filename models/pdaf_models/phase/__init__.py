"""Phase estimation and its features."""
