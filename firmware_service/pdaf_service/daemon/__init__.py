"""The running service: the focus loop, its devices, and the hosts that command it."""
