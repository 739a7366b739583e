"""The device's end of a simulated serial cable."""

import contextlib
import os
import select
import threading
import tty
from abc import abstractmethod

from pdaf_hw.devices import Resource


class SerialDevice(Resource):
    """A device behind the pseudo-terminal `port`. After `_listen`, a thread calls `_receive`."""

    def __init__(self, name: str):
        # Holding the client's end open keeps the terminal alive between clients.
        self._device_fd, self._client_fd = os.openpty()
        tty.setraw(self._client_fd)
        os.set_blocking(self._device_fd, False)
        self.port = os.ttyname(self._client_fd)
        self._stopping = threading.Event()
        self._stop_reader, self._stop_writer = os.pipe()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    @abstractmethod
    def _receive(self, data: bytes) -> None: ...

    def _listen(self) -> None:
        self._thread.start()

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(BlockingIOError):  # a UART drops unread bytes
            os.write(self._device_fd, data)

    def _serve(self) -> None:
        while (
            self._stop_reader not in select.select([self._device_fd, self._stop_reader], [], [])[0]
        ):
            with contextlib.suppress(BlockingIOError):
                self._receive(os.read(self._device_fd, 4096))

    def close(self) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        os.close(self._stop_writer)
        self._thread.join()
        for descriptor in (self._device_fd, self._client_fd, self._stop_reader):
            os.close(descriptor)
