"""Turning termination signals into a flag that a loop polls."""

import signal
from collections.abc import Callable


def install_stop_handlers() -> Callable[[], bool]:
    """Catch SIGTERM, SIGINT and SIGHUP. The result returns whether one has arrived."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: received.append(number))
    return lambda: bool(received)
