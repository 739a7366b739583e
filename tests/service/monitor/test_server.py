"""The monitor's server, over HTTP, in front of a real daemon."""

import json
import re
import socket
import time
from contextlib import ExitStack
from importlib.resources import files
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from support.daemon_process import DEFAULT_TIMEOUT_S, DaemonProcess, wait_until
from support.monitor_process import MonitorProcess

from pdaf_service.monitor.server import MAX_PAGES

API_REQUESTS = [
    ("/api/updates", None),
    ("/api/phase-map", None),
    ("/api/image", None),
    ("/api/control", "MODE auto"),
    ("/api/capture", "jpg"),
]


@pytest.fixture(scope="module")
def daemon():
    with DaemonProcess(fps=30, focus={"mode": "manual"}) as daemon:
        yield daemon.start()


@pytest.fixture(scope="module")
def monitor(daemon):
    with MonitorProcess(daemon.socket) as monitor:
        yield monitor
        assert monitor.stop() == ""
        assert monitor.process.returncode == 0


def collect_statuses(monitor, requests, **headers):
    statuses = set()
    for path, body in requests:
        with monitor.open_response(path, body, **headers) as response:
            statuses.add(response.status)
    return statuses


def send_raw_request(monitor, text):
    with socket.create_connection(("127.0.0.1", monitor.port), DEFAULT_TIMEOUT_S) as connection:
        connection.sendall(text.replace("\n", "\r\n").encode())
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as replies:
            return re.findall(r"HTTP/1.1 (\d+)", replies.read().decode())


def test_the_server_listens_on_loopback_only(monitor):
    listening = [
        fields[1]
        for table in Path("/proc/net").glob("tcp*")
        for fields in map(str.split, table.read_text().splitlines())
        if fields[3] == "0A" and fields[1].endswith(f":{monitor.port:04X}")
    ]
    assert listening == [f"0100007F:{monitor.port:04X}"]


@pytest.mark.parametrize("host", ["localhost:9000", "LOCALHOST", "127.0.0.1:1", "[::1]:8723"])
def test_a_tunnel_may_have_any_loopback_name_and_port(monitor, host):
    requests = [("/", None), ("/api/control", "CANCEL")]
    assert collect_statuses(monitor, requests, Host=host, Origin=f"http://{host}") == {200}


@pytest.mark.parametrize(
    "host", ["other.test", "localhost.other.test", "127.0.0.1.test:80", "localhost@other.test", ""]
)
def test_other_hosts_are_refused_even_with_the_key(daemon, monitor, host):
    assert collect_statuses(monitor, [("/", None), *API_REQUESTS], Host=host) == {403}
    assert daemon.client.status().mode == "manual"


@pytest.mark.parametrize("hosts", ["", "Host: localhost\nHost: other.test\n"])
def test_there_must_be_exactly_one_host(monitor, hosts):
    assert send_raw_request(monitor, f"GET / HTTP/1.1\n{hosts}\n") == ["403"]


@pytest.mark.parametrize("origin", ["http://other.test", "null", "http://127.0.0.1:1", ""])
def test_other_origins_are_refused_even_with_the_key(daemon, monitor, origin):
    assert collect_statuses(monitor, [("/", None), *API_REQUESTS], Origin=origin) == {403}
    assert daemon.client.status().mode == "manual"


@pytest.mark.parametrize("key", [None, "Bearer ", "Bearer guess", "Bearer é"])
def test_another_user_of_the_board_gets_nothing_without_the_key(daemon, monitor, key):
    assert collect_statuses(monitor, API_REQUESTS, Authorization=key) == {401}
    assert daemon.client.status().mode == "manual"


def test_only_the_pages_own_files_are_served(monitor):
    names = [file.name for file in files("pdaf_service.monitor").joinpath("page").iterdir()]
    assert collect_statuses(monitor, [(f"/{name}", None) for name in names]) == {200}
    others = ["/../server.py", "/%2e%2e/server.py", "/page/index.html", "/api/control"]
    assert collect_statuses(monitor, [(path, None) for path in others]) == {404}


@pytest.mark.parametrize(
    ("request_text", "expected_message"),
    [
        ("MOVE code 5000", "the limits are codes 0 to 1023"),
        ("MOVE dioptres nan", "plain decimal"),
        ("WINDOW 0.9 0 0.2 0.2", "inside 0 to 1"),
        ("MODE auto\nTRIGGER", "one line of ASCII"),
        ("MODE é", "one line of ASCII"),
        ("SUBSCRIBE frame", "starts with one of"),
        ("", "starts with one of"),
        ("MODE auto" + " " * 300, "at most 256 bytes"),
    ],
)
def test_a_bad_control_names_its_cause_and_changes_nothing(
    daemon, monitor, request_text, expected_message
):
    before = daemon.client.status()
    status, text = monitor.send_request("/api/control", request_text)
    assert status == 400
    assert expected_message in text
    after = daemon.client.status()
    assert (after.lens, after.mode, after.window) == (before.lens, before.mode, before.window)


def test_a_move_that_is_truncated_is_not_made(daemon, monitor):
    head = f"POST /api/control HTTP/1.1\nHost: localhost\nAuthorization: Bearer {monitor.key}\n"
    assert send_raw_request(monitor, head + "Content-Length: 13\n\nMOVE code 500") == ["200"]
    assert send_raw_request(monitor, head + "Content-Length: 13\n\nMOVE code 60") == ["400"]
    assert daemon.client.status().lens == 500


def test_updates_carry_the_frames_in_order(monitor):
    with monitor.open_response("/api/updates") as stream:
        updates = map(json.loads, stream)
        assert next(updates)["identity"]["module"] == "imx708"
        frames = list(islice((frame for update in updates for frame in update["frames"]), 12))
    assert len(frames) == 12
    assert all(a["frame"] < b["frame"] and a["time_s"] <= b["time_s"] for a, b in pairwise(frames))
    assert all(frame["shift"] is not None for frame in frames)


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/api/image?x=a&y=0", None, "x and y must be numbers"),
        ("/api/image?x=0.5", None, "x and y must be numbers"),
        ("/api/image?x=2&y=0", None, "x and y must be 0 to 1"),
        ("/api/image?x=nan&y=0", None, "plain decimal"),
        ("/api/capture", "png", "jpg|dng"),
        ("/api/capture", "jpg bracket 3 0 1", "jpg|dng"),
        ("/api/capture", "jpg", "the camera gives no image"),
    ],
)
def test_a_bad_image_request_names_its_cause(monitor, path, body, expected_message):
    status, text = monitor.send_request(path, body)
    assert (status, expected_message in text) == (400, True)


def test_grid_cells_have_the_confidence_of_the_window(daemon, monitor):
    confidence = json.loads(monitor.send_request("/api/phase-map")[1])["confidence"]
    assert np.min(confidence) == pytest.approx(daemon.client.status().confidence, abs=0.05)


def test_the_page_count_is_limited(daemon):
    with MonitorProcess(daemon.socket) as monitor, ExitStack() as pages:
        for _ in range(MAX_PAGES):
            assert pages.enter_context(monitor.open_response("/api/updates")).status == 200
        assert monitor.send_request("/api/updates") == (429, "8 pages are open; close one")
        pages.close()
        wait_until(lambda: time.sleep(0.1) or collect_statuses(monitor, API_REQUESTS[:1]) == {200})


def test_a_port_in_use_and_a_file_that_is_no_socket_get_one_line(daemon, monitor, run_cli):
    for path, expected_message in [
        (daemon.socket, "choose another with --port"),
        (daemon.log, "not a socket"),
    ]:
        result = run_cli("pdaf", "monitor", "--socket", path, "--port", monitor.port, timeout=60)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert expected_message in result.stderr
