"""The monitor's web server.

It keeps no connection to the daemon. Each request opens its own, so with no page open the daemon
serves nothing, and the next request finds a daemon that has restarted.

The daemon's socket is closed to other users, but a loopback port is open to all of them and to
every site that the browser visits. So everything but the static files needs the key from the
printed URL; the Host must name loopback, against DNS rebinding; and any Origin must be this one.
"""

import contextlib
import json
import re
import secrets
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from pathlib import Path
from typing import Any

from pdaf_hw.errors import InputError
from pdaf_hw.framing import MAX_LINE_BYTES
from pdaf_service.client import Client
from pdaf_service.monitor import relay
from pdaf_service.monitor.relay import Response

Endpoint = Callable[[Client, str], Response]
"""Takes the query of a GET, or the body of a POST."""

LOOPBACK = "127.0.0.1"
LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
"""Any port is accepted, because a tunnel's local port may differ."""
MAX_PAGES = 8
MAX_CONCURRENT_REQUESTS = 12
"""With one stream for each page, this leaves 12 of the daemon's 32 connections to other clients."""
IDLE_TIMEOUT_S = 30
GET_ENDPOINTS: dict[str, Endpoint] = {
    "/api/phase-map": relay.fetch_phase_map,
    "/api/image": relay.fetch_image,
}
POST_ENDPOINTS: dict[str, Endpoint] = {
    "/api/control": relay.send_control,
    "/api/capture": relay.capture_still,
}
MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _load_static_files() -> dict[str, Response]:
    """Return the page's files by URL path, so that no request's path reaches the file system."""
    responses = {
        f"/{file.name}": Response(MEDIA_TYPES[suffix], file.read_bytes())
        for file in files(__package__).joinpath("page").iterdir()
        if (suffix := Path(file.name).suffix) in MEDIA_TYPES
    }
    return responses | {"/": responses["/index.html"]}


class MonitorServer(socketserver.ThreadingTCPServer):
    """Serves the page on loopback. Raises `InputError` if `port` is in use.

    `daemon_socket` None selects the client's default socket, and `port` 0 any free port.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, daemon_socket: Path | None, port: int):
        self.daemon_socket = daemon_socket
        self.key = secrets.token_urlsafe(16)
        self.static_files = _load_static_files()
        self.page_slots = threading.BoundedSemaphore(MAX_PAGES)
        self.request_slots = threading.BoundedSemaphore(MAX_CONCURRENT_REQUESTS)
        try:
            super().__init__((LOOPBACK, port), _RequestHandler)
        except OSError as error:
            raise InputError(
                f"cannot listen on port {port}: {error.strerror}", "choose another with --port"
            ) from None
        self.port: int = self.server_address[1]
        self.url = f"http://{LOOPBACK}:{self.port}/#{self.key}"


class _RequestHandler(BaseHTTPRequestHandler):
    server: MonitorServer
    protocol_version = "HTTP/1.1"
    timeout = IDLE_TIMEOUT_S
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the page was closed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a page makes a request for each frame, and displays its own errors."""

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self._authorise_request(needs_key=path.startswith("/api/")):
            return
        if path in self.server.static_files:
            self._send_response(HTTPStatus.OK, self.server.static_files[path])
        elif path == "/api/updates":
            self._stream_updates()
        elif path in GET_ENDPOINTS:
            self._call_endpoint(GET_ENDPOINTS[path], query)
        else:
            self._send_error(HTTPStatus.NOT_FOUND, "there is no such page")

    def do_POST(self) -> None:
        if not self._authorise_request(needs_key=True):
            return
        length = self.headers.get("Content-Length", "")
        if self.path not in POST_ENDPOINTS:
            self._send_error(HTTPStatus.NOT_FOUND, "there is no such page")
        elif not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > MAX_LINE_BYTES:
            self._send_error(HTTPStatus.BAD_REQUEST, f"a request is at most {MAX_LINE_BYTES} bytes")
        elif len(body := self.rfile.read(int(length))) < int(length):
            # A prefix of `MOVE code 500` is a different valid move.
            self._send_error(HTTPStatus.BAD_REQUEST, "the request is truncated")
        else:
            self._call_endpoint(POST_ENDPOINTS[self.path], body.decode("latin-1"))

    def _authorise_request(self, needs_key: bool) -> bool:
        """Return whether the request may proceed. If not, the error has been sent."""
        hosts = self.headers.get_all("Host", [])
        authorisation = self.headers.get("Authorization", "").encode()
        if len(hosts) != 1 or not LOOPBACK_HOST.fullmatch(hosts[0]):
            self._send_error(HTTPStatus.FORBIDDEN, "the monitor is served to localhost only")
        elif self.headers.get_all("Origin", []) not in ([], [f"http://{hosts[0]}"]):
            self._send_error(HTTPStatus.FORBIDDEN, "other sites may not use the monitor")
        elif needs_key and not secrets.compare_digest(
            authorisation, f"Bearer {self.server.key}".encode()
        ):
            self._send_error(HTTPStatus.UNAUTHORIZED, "open the address that pdaf monitor printed")
        else:
            return True
        return False

    def _call_endpoint(self, endpoint: Endpoint, argument: str) -> None:
        try:
            with self.server.request_slots, Client(self.server.daemon_socket) as daemon:
                response = endpoint(daemon, argument)
        except InputError as error:
            self._send_error(HTTPStatus.BAD_REQUEST, str(error))
        except OSError as error:
            self._send_error(HTTPStatus.BAD_GATEWAY, error.strerror or str(error))
        else:
            self._send_response(HTTPStatus.OK, response)

    def _stream_updates(self) -> None:
        """Send one JSON object per line. If the daemon is lost, the last line gives the reason."""
        if not self.server.page_slots.acquire(blocking=False):
            self._send_error(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_PAGES} pages are open; close one")
            return
        try:
            self._send_headers(HTTPStatus.OK, "application/x-ndjson", {"Connection": "close"})
            with Client(self.server.daemon_socket) as daemon:
                for update in relay.generate_updates(daemon):
                    self._send_line(update)
        except OSError as error:
            self._send_line({"lost": error.strerror or str(error)})
        except InputError as error:  # a daemon of an earlier version lacks some requests
            self._send_line({"lost": f"the daemon refused a request ({error}); restart it"})
        finally:
            self.server.page_slots.release()

    def _send_line(self, message: relay.Message) -> None:
        self.wfile.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    def _send_error(self, status: HTTPStatus, message: str) -> None:
        # Close the connection, so that an unread body is not parsed as the next request.
        headers = {"Connection": "close"}
        if status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        body = message.encode(errors="replace")
        self._send_response(status, Response("text/plain; charset=utf-8", body, headers))

    def _send_response(self, status: HTTPStatus, response: Response) -> None:
        headers = {"Content-Length": str(len(response.body))} | response.headers
        self._send_headers(status, response.media_type, headers)
        self.wfile.write(response.body)

    def _send_headers(self, status: HTTPStatus, media_type: str, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in ({"Content-Type": media_type} | SECURITY_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
