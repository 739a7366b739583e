"""Runs a policy's cycles, and follows the subject between them."""
