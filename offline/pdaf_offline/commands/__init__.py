"""One module for each `pdaf-offline` command."""
