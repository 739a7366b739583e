"""The flight recorder, and replay of what it wrote."""
