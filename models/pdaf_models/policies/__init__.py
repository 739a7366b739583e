"""Ways to choose the lens's next position. None does I/O or reads a clock."""
