"""A `pdaf monitor` process, and a headless Chromium to open its page."""

import http.client
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from support.daemon_process import DEFAULT_TIMEOUT_S

BROWSER_TIMEOUT_MS = 60_000
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]


class MonitorProcess(ExitStack):
    def __init__(self, socket, port=0):
        super().__init__()
        command = [Path(sys.executable).with_name("pdaf"), "monitor", "--json"]
        command += ["--socket", socket, "--port", str(port)]
        self.process = self.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        self.callback(self.process.kill)
        ready = json.loads(self.process.stdout.readline() or pytest.fail(self.stop()))
        self.url, self.port = ready["url"], ready["port"]
        self.key = self.url.partition("#")[2]

    def stop(self):
        """Terminate the process, and return its standard error."""
        self.process.terminate()
        return self.process.communicate(timeout=DEFAULT_TIMEOUT_S)[1]

    @contextmanager
    def open_response(self, path, body=None, **headers):
        """Yield the response to a request with the key. A header whose value is None is omitted."""
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        with closing(
            http.client.HTTPConnection("127.0.0.1", self.port, DEFAULT_TIMEOUT_S)
        ) as connection:
            sent_headers = {name: value for name, value in headers.items() if value is not None}
            connection.request("GET" if body is None else "POST", path, body, sent_headers)
            with connection.getresponse() as response:
                yield response

    def send_request(self, path, body=None, **headers):
        with self.open_response(path, body, **headers) as response:
            return response.status, response.read().decode()


@contextmanager
def launch_chromium(*flags):
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    playwright.expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with (
        playwright.sync_playwright() as driver,
        closing(
            driver.chromium.launch(executable_path=path, args=[*OFFLINE_FLAGS, *flags])
        ) as browser,
    ):
        yield browser
