"""Reading and writing light fields."""
