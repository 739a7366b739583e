"""Optical, sensor and actuator models."""
