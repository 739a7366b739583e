"""The `pdaf` command line."""
