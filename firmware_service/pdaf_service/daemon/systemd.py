"""The sd_notify protocol: readiness, status and the watchdog."""

import contextlib
import os
import socket
import time


class SystemdNotifier:
    """Does nothing outside systemd."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        is_watched = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._ping_interval_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 4e6 if is_watched else 0
        self._next_ping_s = 0.0
        self._last_status = ""

    def send_message(self, message: str) -> None:
        if self._address:
            with contextlib.suppress(OSError):
                self._socket.sendto(message.encode(errors="replace"), self._address)

    def report_status(self, text: str) -> None:
        """Set the line that `systemctl status` shows, if it has changed."""
        if text != self._last_status:
            self._last_status = text
            self.send_message(f"STATUS={text}")

    def ping_watchdog(self) -> None:
        """Call on each iteration of the focus loop, so that a hung loop is restarted."""
        if self._ping_interval_s and time.monotonic() >= self._next_ping_s:
            self._next_ping_s = time.monotonic() + self._ping_interval_s
            self.send_message("WATCHDOG=1")

    def close(self) -> None:
        self._socket.close()
