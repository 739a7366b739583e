"""The monitor: a web page, and a server that connects it to the daemon's socket."""
