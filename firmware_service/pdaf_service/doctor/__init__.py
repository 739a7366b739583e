"""What `pdaf doctor` lists and checks."""
