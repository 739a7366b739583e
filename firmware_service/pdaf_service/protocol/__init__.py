"""The host protocols, without I/O: bytes in, commands to a `Service`, bytes out."""
