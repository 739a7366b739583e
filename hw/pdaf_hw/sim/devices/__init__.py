"""Simulated devices behind the driver interfaces."""
