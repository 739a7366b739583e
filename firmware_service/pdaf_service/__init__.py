"""The daemon: focus state machine, host protocols and recording."""
