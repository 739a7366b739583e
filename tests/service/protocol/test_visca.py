import os
import re
import select
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyvisca.visca import PTZ
from support.daemon_process import IN_FOCUS, DaemonProcess, HostPort, wait_until
from support.in_process_service import InProcessService
from support.synthetic_camera import Condition

from pdaf_service.protocol.visca import ViscaSession
from pdaf_service.protocol.visca_packets import PacketReader

PAGE = (Path(__file__).parents[3] / "docs/visca.md").read_text()
VERSION_INQUIRY, VERSION_REPLY = "81 09 00 02 FF", "90 50 00 00 50 44 00 01 02 FF"


class ViscaHost:
    def __init__(self, service, positions=None, address=None):
        self.service, self.session = service, ViscaSession(service, positions, address)

    def send_packet(self, packet):
        """Send one byte at a time, and return the immediate replies."""
        replies = (self.session.receive_bytes(bytes([byte])) for byte in bytes.fromhex(packet))
        return b"".join(replies).hex(" ").upper()

    def run_frames(self, count=10):
        return self.service.run_session(self.session, count).hex(" ").upper()

    def run_command(self, body):
        """Send `81 01 04 body FF`, and return the reply that ends it."""
        replies = self.send_packet(f"81 01 04 {body} FF")
        if replies == "90 41 FF":
            return wait_until(lambda: self.run_frames(1))
        return replies.removeprefix("90 41 FF ")

    @property
    def lens(self):
        return self.service.get_status().lens


@pytest.fixture
def make_host():
    with ExitStack() as opened:

        def open_host(positions=None, address=None, **focus):
            host = ViscaHost(
                opened.enter_context(InProcessService(focus=focus)), positions, address
            )
            host.run_frames(3)
            return host

        yield open_host


@pytest.fixture
def host(make_host):
    return make_host()


def test_the_documented_example_is_byte_exact(make_host):
    host, sent = make_host(mode="continuous"), ""
    lines = re.findall(r"^([<>]) ((?:[0-9A-F]{2} )*FF)", PAGE, re.M)
    assert len(lines) > 10
    for direction, packet in lines:
        if direction == ">":
            assert sent == ""
            sent = host.send_packet(packet)
        else:
            sent = sent or host.run_frames(30)
            assert sent.startswith(packet)
            sent = sent.removeprefix(packet).strip()


@pytest.mark.parametrize(
    ("packet", "reply"),
    [
        (VERSION_INQUIRY, VERSION_REPLY),
        ("81 09 04 00 FF", "90 50 02 FF"),
        ("81 09 04 38 FF", "90 50 03 FF"),
        ("81 09 04 48 FF", "90 50 00 01 0B 0D FF"),
        ("81 09 04 28 FF", "90 50 00 03 0F 0F FF"),
        ("81 01 04 08 00 FF", "90 41 FF 90 51 FF"),
        ("81 01 00 01 FF", "90 50 FF"),
        ("88 01 00 01 FF", "88 01 00 01 FF"),
        ("81 21 FF", "90 61 05 FF"),
        ("81 22 FF", "90 62 05 FF"),
        ("82 09 04 48 FF", ""),
        ("90 41 FF", ""),
        ("81 FF", "90 60 02 FF"),
        ("81 01 04 07 28 FF", "90 60 02 FF"),
        ("81 01 06 04 FF", "90 60 02 FF"),
        ("81 01 04 07 02 FF", "90 41 FF 90 51 FF"),
        ("81 01 04 07 37 FF", "90 41 FF 90 51 FF"),
        ("81 01 04 47 04 00 00 00 FF", "90 41 FF 90 51 FF"),
        ("81 01 04 06 03 FF", "90 41 FF 90 51 FF"),
        ("81 01 04 57 00 FF", "90 41 FF 90 51 FF"),
        ("81 01 04 57 01 FF", "90 61 41 FF"),
        ("81 01 04 3F 02 09 FF", "90 61 41 FF"),
        ("81 09 04 57 FF", "90 50 00 FF"),
        ("81 09 04 06 FF", "90 50 03 FF"),
        ("88 01 00 10 FF", "88 01 00 10 FF"),
        ("81 09 7E 7E 00 FF", "90 50 00 00 00 00 00 03 00 01 0B 0D 00 04 00 FF"),
        ("81 01 04 08 28 FF", "90 60 02 FF"),
        ("81 01 04 48 00 01 FF", "90 60 02 FF"),
        ("81 01 04 48 00 00 10 00 FF", "90 60 02 FF"),
        ("81 01 04 48 0F 0F 0F 0F FF", "90 60 02 FF"),
        ("81 09 04 47 FF", "90 50 00 00 00 00 FF"),
        ("81" + " 01" * 40 + " FF", "90 60 02 FF"),
    ],
)
def test_replies(host, packet, reply):
    assert (host.send_packet(packet), host.run_frames(), host.lens) == (reply, "", 445)


def test_address_set_changes_the_header_both_ways(host):
    assert host.send_packet("88 30 03 FF") == "88 30 04 FF"
    assert host.send_packet("81 09 04 38 FF") == ""
    assert host.send_packet("83 09 04 38 FF") == "B0 50 03 FF"


@pytest.mark.parametrize("move", ["08 02", "08 35", "18 02", "48 00 02 00 00"])
def test_a_manual_move_in_auto_focus_is_not_executable(make_host, move):
    assert make_host(mode="continuous").send_packet(f"81 01 04 {move} FF") == "90 61 41 FF"


def test_toggle_and_sensitivity_read_back(host):
    for command, inquiry, value in (
        ("38 10", 38, 2),
        ("38 10", 38, 3),
        ("58 03", 58, 3),
        ("58 02", 58, 2),
    ):
        assert host.send_packet(f"81 01 04 {command} FF") == "90 41 FF 90 51 FF"
        assert host.send_packet(f"81 09 04 {inquiry} FF") == f"90 50 0{value} FF"


def test_two_commands_fill_the_sockets_and_a_third_is_not_executed(host):
    replies = [host.send_packet(f"81 01 04 48 00 02 00 0{digit} FF") for digit in "123"]
    assert replies == ["90 41 FF", "90 42 FF", "90 60 03 FF"]
    assert (host.run_frames(), host.lens) == ("90 51 FF 90 52 FF", 0x202)


def test_cancel_ends_a_one_push_which_then_never_completes(host):
    assert host.send_packet("81 01 04 18 01 FF 81 21 FF") == "90 41 FF 90 61 04 FF"
    assert (host.run_frames(), host.service.get_status().state) == ("", "idle")


def test_a_one_push_that_fails_is_not_completed(host):
    host.send_packet("81 01 04 18 01 FF")
    host.service.source.condition = Condition.BLANK
    assert host.run_frames(150) == "90 61 41 FF"


def test_a_fault_ends_a_waiting_command(host):
    host.send_packet("81 01 04 18 02 FF")
    host.service.handler.set_fault("lens")
    assert host.run_frames() == "90 61 41 FF"


def test_near_and_far_run_at_their_speed_until_stopped_or_limited(make_host):
    host = make_host(limits_dioptres=(0, 10))
    host.send_packet("81 01 04 08 30 FF")
    host.run_frames(31)
    assert host.lens == 445 + 480 // 8
    host.send_packet("81 01 04 08 00 FF")
    host.run_frames()
    assert host.lens == 445 + 480 // 8
    for direction, end in (("37", 765), ("02", 445)):
        host.send_packet(f"81 01 04 08 {direction} FF")
        host.run_frames(60)
        assert host.lens == end


@pytest.mark.parametrize(("direction", "end_dioptres"), [("27", 0), ("37", 15)])
def test_a_held_drive_stops_just_beyond_the_focus_range(host, direction, end_dioptres):
    host.send_packet(f"81 01 04 08 {direction} FF")
    host.run_frames(90)
    assert 0.1 < abs(host.service.get_status().dioptres - end_dioptres) < 1


def test_a_drive_from_outside_the_focus_range_does_not_jump(host):
    host.run_command("48 00 00 06 04")
    for direction, expected_codes in (("27", [100]), ("30", range(101, 130))):
        host.send_packet(f"81 01 04 08 {direction} FF")
        host.run_frames(10)
        assert host.lens in expected_codes


def test_the_lens_block_holds_the_fields_that_obs_ptz_and_companion_read(make_host):
    host = make_host(positions=(0x1000, 0xC000), limits_dioptres=(0, 15))
    host.send_packet("81 01 04 48 06 08 00 00 FF")
    block = bytes.fromhex(host.send_packet("81 09 7E 7E 00 FF"))
    assert (len(block), block[6:8].hex(), block[8:12].hex()) == (16, "0c00", "06080000")
    assert (block[13], block[14]) == (0b100, 0b010)
    host.run_frames()
    host.send_packet("81 01 04 38 02 FF 81 01 04 58 03 FF")
    host.run_frames(40)
    assert bytes.fromhex(host.send_packet("81 09 7E 7E 00 FF"))[13:15] == bytes([0b001, 0])


def test_standby_releases_the_camera_and_power_on_resumes(host):
    assert host.run_command("00 03") == "90 51 FF"
    assert host.service.source.camera.is_closed
    assert host.send_packet("81 09 04 00 FF") == "90 50 03 FF"
    assert host.send_packet("81 09 7E 7E 02 FF") == "90 50" + " 00" * 13 + " FF"
    assert host.run_command("18 01") == "90 61 41 FF"
    assert [host.run_command(body) for body in ("00 02", "00 02", "18 01")] == ["90 51 FF"] * 3
    assert host.send_packet("81 09 7E 7E 02 FF").startswith("90 50 01")


def test_presets_are_set_recalled_and_reset(host):
    for body in ("48 00 02 00 00", "3F 01 7F", "38 02", "3F 02 7F"):
        assert host.run_command(body) == "90 51 FF"
    assert (host.service.source.driven[-1], host.service.get_status().mode) == (0x200, "manual")
    assert host.send_packet("81 09 04 3F FF") == "90 50 7F FF"
    assert [host.run_command(body) for body in ("3F 00 7F", "3F 02 7F")] == [
        "90 51 FF",
        "90 61 41 FF",
    ]


def test_zoom_with_focus_moves_the_focus(host):
    assert host.run_command("47 01 00 00 00 00 02 00 00") == "90 51 FF"
    assert host.lens == 0x200


def test_lens_initialisation_reopens_the_lens_and_restores_its_position(host):
    source, lens = host.service.source, host.service.source.lens
    source.driven.append(0)
    assert host.run_command("19 01") == "90 51 FF"
    assert (lens.is_closed, source.lens.is_closed, source.driven[-1]) == (True, False, 445)


def test_a_fixed_address_is_announced_and_kept(make_host):
    host = make_host(address=3)
    assert host.session.get_greeting().hex() == "b038ff"
    assert host.send_packet("88 30 01 FF") == "88 30 04 FF"
    assert host.send_packet("81 09 04 38 FF 83 09 04 38 FF") == "B0 50 03 FF"


def test_the_near_limit_holds_back_a_direct_move(host):
    host.send_packet("81 01 04 28 00 02 00 00 FF 81 01 04 48 00 03 00 00 FF")
    assert (host.lens, host.send_packet("81 09 04 28 FF")) == (0x200, "90 50 00 02 00 00 FF")


def test_positions_can_follow_another_cameras_scale(make_host):
    host = make_host(positions=(0x1000, 0xC000))
    host.send_packet("81 01 04 48 0C 00 00 00 FF")
    assert (host.lens, host.send_packet("81 09 04 48 FF")) == (925, "90 50 0C 00 00 00 FF")


@given(st.binary(max_size=200), st.integers(1, 50))
def test_packets_do_not_depend_on_how_the_bytes_are_split(noise, size):
    data, reader = noise + bytes.fromhex(VERSION_INQUIRY), PacketReader()
    packets = [p for at in range(0, len(data), size) for p in reader.feed(data[at : at + size])]
    assert packets == PacketReader().feed(data)
    assert packets[-1] == data[-5:-1]


FOCUS_PACKETS = st.builds(
    lambda what, rest: bytes([0x81, 1, 4, what, *rest, 0xFF]),
    st.sampled_from([0x08, 0x18, 0x28, 0x38, 0x48, 0x58]),
    st.sampled_from([0, 1, 2, 3, 0x10, 0x27, 0x37]).map(lambda byte: [byte])
    | st.lists(st.integers(0, 5), min_size=3, max_size=3).map(lambda digits: [0, *digits]),
)


@settings(max_examples=30)
@given(st.lists(st.tuples(FOCUS_PACKETS, st.integers(0, 2)), max_size=25))
def test_every_acknowledged_command_ends_exactly_once(packets):
    with InProcessService() as service:
        host, replies = ViscaHost(service), ""
        for packet, frame_count in packets:
            replies += f" {host.send_packet(packet.hex())} {host.run_frames(frame_count)}"
        replies += f" {host.run_frames(30)}"
    busy = set()
    for reply in bytes.fromhex(replies).split(b"\xff")[:-1]:
        kind, socket = divmod(reply[1], 16)
        assert kind != 4 or socket not in busy
        assert kind != 5 or socket in busy
        (busy.add if kind == 4 else busy.discard)(socket)
    assert not busy


@pytest.fixture
def pyvisca_camera():
    """pyvisca and the daemon each open a terminal, and a thread relays between the two."""
    with DaemonProcess(host={"protocol": "visca"}) as daemon:
        daemon.start()
        port, unplugged = HostPort(), threading.Event()
        ends = {port.descriptor: daemon.host.descriptor, daemon.host.descriptor: port.descriptor}

        def relay_bytes():
            while not unplugged.is_set():
                for end in select.select(list(ends), [], [], 0.02)[0]:
                    os.write(ends[end], os.read(end, 256))

        camera = PTZ(port.path)  # before the relay, because pyserial flushes its input on opening
        thread = threading.Thread(target=relay_bytes)
        thread.start()
        yield camera, daemon
        camera.close()
        unplugged.set()
        thread.join()
        port.close()


def test_pyvisca_drives_the_real_daemon(pyvisca_camera):
    camera, daemon = pyvisca_camera

    def expect_reply(expected):
        received = []
        wait_until(
            lambda: received.append(camera.read()) or len("".join(received)) >= len(expected)
        )
        assert "".join(received) == expected

    expect_reply("9038ff")
    camera.focus_near()
    expect_reply("906141ff")
    camera.comm("8101043803FF")
    expect_reply("9041ff9051ff")
    for drive, expected_codes in (
        (camera.focus_near, range(800, 1024)),
        (camera.focus_far, range(700)),
    ):
        drive(7)
        expect_reply("9041ff9051ff")
        wait_until(lambda expected_codes=expected_codes: daemon.driven[-1] in expected_codes)
        camera.focus_stop()
        expect_reply("9041ff9051ff")
    camera.comm("8101044800020000FF")
    expect_reply("9041ff9051ff")
    assert daemon.driven[-1] == 0x200
    camera.autofocus()
    expect_reply("9041ff9051ff")
    daemon.wait_for_focus(IN_FOCUS)
