"""One module for each `pdaf` command."""
