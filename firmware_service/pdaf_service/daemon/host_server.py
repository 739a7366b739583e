"""One thread that serves the host's serial port and the Unix socket, and never blocks on either."""

import contextlib
import errno
import fcntl
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path

import serial

from pdaf_hw.devices import Resource
from pdaf_hw.drivers.serial_port import open_serial_port
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.framing import UNSOLICITED, encode_line
from pdaf_service.daemon.config import HostSettings
from pdaf_service.protocol.messages import MAX_PREVIEW_LINE_BYTES, Status
from pdaf_service.protocol.native import NativeSession, remove_polling
from pdaf_service.protocol.registry import HOST_PROTOCOLS
from pdaf_service.protocol.session import EVENT_KEYS, Service, Session

log = logging.getLogger(__name__)

MAX_CLIENT_COUNT = 32
MAX_UNSENT_BYTES = {"serial": 4096, "socket": 2 * MAX_PREVIEW_LINE_BYTES}
MAX_QUEUED_STATUSES = 256
READ_BYTES = 1024
FLOOD_READ_BYTES = 256
FLOOD_BACKOFF_RATIO = 4
"""After a read of `FLOOD_READ_BYTES`, a host is not read for this multiple of the CPU time used."""
CONGESTED_BYTES = 64
REOPEN_INTERVAL_S = 0.25

_get_event_values = attrgetter(*EVENT_KEYS)


class Connection:
    def __init__(self, channel: serial.Serial | socket.socket, session: Session):
        self.channel = channel
        self.kind = "socket" if isinstance(channel, socket.socket) else "serial"
        self.session = session
        self.resume_s = 0.0
        self._descriptor = channel.fileno()
        self._partial = b""
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0

    def fileno(self) -> int:
        return self._descriptor

    @property
    def has_unsent(self) -> bool:
        return bool(self._partial or self._queue)

    @property
    def is_congested(self) -> bool:
        if isinstance(self.channel, serial.Serial) and not self.has_unsent:
            return self.channel.out_waiting > CONGESTED_BYTES
        return self.has_unsent

    def send(self, data: bytes) -> int:
        """Send or queue `data`. Returns the number of older messages that were dropped."""
        dropped_count = 0
        while self._queue and self._queued_bytes + len(data) > MAX_UNSENT_BYTES[self.kind]:
            self._queued_bytes -= len(self._queue.popleft())
            dropped_count += 1
        self._queue.append(data)
        self._queued_bytes += len(data)
        self.flush()
        return dropped_count

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.has_unsent:
                if not self._partial:
                    self._partial = self._queue.popleft()
                    self._queued_bytes -= len(self._partial)
                self._partial = self._partial[os.write(self._descriptor, self._partial) :]


def _open_listener(path: Path, opened: ExitStack) -> socket.socket:
    """Listen for this user and group. The lock, unlike the socket file, ends with its process."""
    lock = opened.enter_context(path.with_name(path.name + ".lock").open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(errno.EBUSY, "another daemon is listening here", str(path)) from None
    if path.is_socket():
        path.unlink()
    listener = opened.enter_context(socket.socket(socket.AF_UNIX))
    try:
        listener.bind(str(path))
    except OSError as error:
        reason = "it exists, and is not a socket" if error.errno == errno.EADDRINUSE else error
        raise InputError(f"cannot listen on {path}: {reason}", "choose another socket") from None
    opened.callback(path.unlink, missing_ok=True)
    path.chmod(0o660)  # nobody can connect before `listen`
    listener.listen()
    listener.setblocking(False)
    return listener


class HostServer(Resource):
    """`record_traffic(kind, direction, data)` gets all traffic but the polling on the socket."""

    def __init__(
        self,
        service: Service,
        settings: HostSettings,
        record_traffic: Callable[[str, str, bytes], None],
    ):
        self._service = service
        self._settings = settings
        self._record_traffic = record_traffic
        self._connections: list[Connection] = []
        self._statuses: deque[Status] = deque(maxlen=MAX_QUEUED_STATUSES)
        self._last_status = Status()
        self._listener: socket.socket | None = None
        self._reopen_s: float | None = 0.0 if settings.port else None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve_connections, name="hosts", daemon=True)
        self._opened = ExitStack()
        self._wakeup, self._waker = map(self._opened.enter_context, socket.socketpair())
        self._waker.setblocking(False)

    def open_host_port(self) -> None:
        """Raises `DeviceError` if the port cannot be opened. The thread then keeps retrying."""
        if not self._settings.port:
            return
        port = open_serial_port(self._settings.port, self._settings.effective_baud, 0)
        protocol = HOST_PROTOCOLS[self._settings.protocol]
        session = protocol.create_session(self._service, self._settings)
        self._connections.append(Connection(port, session))
        self._reopen_s = None

    def open_socket(self, path: Path) -> None:
        self._listener = _open_listener(path, self._opened)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def publish_status(self, status: Status) -> None:
        """Queue `status` for the sessions. Any thread may call this, one at a time."""
        previous, self._last_status = self._last_status, status
        connections = tuple(self._connections)
        is_new_frame = status.frame != previous.frame
        if is_new_frame and _get_event_values(status) == _get_event_values(previous):
            # Waking the thread would cost as much as the frame's own processing.
            connections = tuple(peer for peer in connections if peer.session.needs_every_frame)
        if not connections:
            return
        self._statuses.append(status)
        if threading.current_thread() is not self._thread:
            self._wake_thread()

    def _wake_thread(self) -> None:
        with contextlib.suppress(OSError):  # a full buffer means that a wake-up is pending
            self._waker.send(b"!")

    def _serve_connections(self) -> None:
        for connection in list(self._connections):
            self._run_connection_handler(connection, self._send_greeting)
        while not self._is_stopping:
            readable, writable = self._wait_for_io()
            if self._wakeup in readable:
                self._wakeup.recv(4096)
            self._dispatch_statuses()
            for connection in list(self._connections):
                if connection in writable:
                    self._run_connection_handler(connection, Connection.flush)
                if connection in readable:
                    self._run_connection_handler(connection, self._read_requests)
            if self._listener and self._listener in readable:
                self._accept_client(self._listener)
            if self._reopen_s is not None and time.monotonic() >= self._reopen_s:
                self._reopen_host_port()
        self._dispatch_statuses()

    def _wait_for_io(self) -> tuple[list[object], list[object]]:
        now_s = time.monotonic()
        deadlines_s = [peer.resume_s for peer in self._connections if peer.resume_s > now_s]
        deadlines_s += [self._reopen_s] if self._reopen_s is not None else []
        deadlines_s += [now_s] if self._statuses else []
        readers: list[Connection | socket.socket] = [self._wakeup]
        readers += [self._listener] if self._listener else []
        readers += [peer for peer in self._connections if peer.resume_s <= now_s]
        readable, writable, _ = select.select(
            readers,
            [peer for peer in self._connections if peer.has_unsent],
            [],
            max(min(deadlines_s) - now_s, 0) if deadlines_s else None,
        )
        return list(readable), list(writable)

    def _dispatch_statuses(self) -> None:
        for _ in range(len(self._statuses)):
            status = self._statuses.popleft()

            def notify_session(connection: Connection, status: Status = status) -> None:
                output = connection.session.handle_status(
                    status, time.monotonic(), connection.is_congested
                )
                self._send_bytes(connection, output)

            for connection in list(self._connections):
                self._run_connection_handler(connection, notify_session)

    def _run_connection_handler(
        self, connection: Connection, action: Callable[[Connection], None]
    ) -> None:
        if connection not in self._connections:
            return
        try:
            action(connection)
        except BlockingIOError:
            pass
        except OSError as error:
            self._connections.remove(connection)
            connection.channel.close()
            if connection.kind == "serial":
                log.warning("lost the host port %s: %s", self._settings.port, error)
                self._reopen_s = time.monotonic() + REOPEN_INTERVAL_S

    def _read_requests(self, connection: Connection) -> None:
        started_s = time.thread_time()
        data = os.read(connection.fileno(), READ_BYTES)
        if not data:
            raise ConnectionError("the peer closed the connection")
        self._record_bytes(connection, "in", data)
        self._send_bytes(connection, connection.session.receive_bytes(data))
        if len(data) >= FLOOD_READ_BYTES:
            connection.resume_s = time.monotonic() + FLOOD_BACKOFF_RATIO * (
                time.thread_time() - started_s
            )

    def _send_greeting(self, connection: Connection) -> None:
        self._send_bytes(connection, connection.session.get_greeting())

    def _send_bytes(self, connection: Connection, data: bytes) -> None:
        if data:
            self._service.host_counts.unsent_count += connection.send(data)
            self._record_bytes(connection, "out", data)

    def _record_bytes(self, connection: Connection, direction: str, data: bytes) -> None:
        # One open monitor page would push every command out of the recorder within seconds.
        if recorded := remove_polling(data) if connection.kind == "socket" else data:
            self._record_traffic(connection.kind, direction, recorded)

    def _accept_client(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            client, _ = listener.accept()
            if sum(peer.kind == "socket" for peer in self._connections) >= MAX_CLIENT_COUNT:
                message = f"ERR BUSY the daemon already has {MAX_CLIENT_COUNT} clients; close one"
                with client:
                    client.send(encode_line(UNSOLICITED, message), socket.MSG_DONTWAIT)
                return
            client.setblocking(False)
            self._connections.append(
                Connection(client, NativeSession(self._service, is_local=True))
            )

    def _reopen_host_port(self) -> None:
        try:
            self.open_host_port()
        except DeviceError:
            self._reopen_s = time.monotonic() + REOPEN_INTERVAL_S
        else:
            log.info("opened the host port %s", self._settings.port)
            self._run_connection_handler(self._connections[-1], self._send_greeting)

    def close(self) -> None:
        self._is_stopping = True
        if self.is_alive:
            self._wake_thread()
            self._thread.join()
        while self._connections:
            self._connections.pop().channel.close()
        self._opened.close()
