import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pdaf_hw import framing
from pdaf_hw.framing import LineReader, encode_line
from pdaf_hw.sim.devices.lens_bridge import FIRMWARE_DIRECTORY, load_firmware

ROOT = Path(__file__).parents[2]

# What the Linux drivers send to wake the chip, and then to set the code 0x2A5.
WRITES = {
    "dw9714": ["2a50"],
    "dw9807": ["0200", "05", "0302a5"],
    "dw9817": ["0200", "05", "0302a5"],
    "ak7375": ["0200", "002a50"],
}

FAKE_MACHINE = """
import sys
class Pin:
    def __init__(self, number): pass
class WDT:
    def __init__(self, timeout): pass
    def feed(self): pass
class I2C:
    def __init__(self, bus, sda, scl, freq): pass
    def readfrom(self, address, count): return bytes(count)
    def writeto(self, address, data):
        print(data.hex(), file=sys.stderr)
        return len(data)
"""


class Bus:
    def __init__(self):
        self.writes, self.busy_polls, self.is_present = [], 0, True

    def writeto(self, address, data):
        if not self.is_present:
            raise OSError(5)
        self.writes.append(data.hex())
        return len(data)

    def readfrom(self, address, count):
        self.busy_polls -= 1
        return bytes([self.busy_polls >= 0]) * count


def make_link(chip, code_range=None):
    bus = Bus()
    link = load_firmware("link")["Link"](
        load_firmware("vcm_drivers")["VCM_DRIVERS"][chip](bus, 12), code_range
    )
    return bus, link


def send_request(link, text):
    return LineReader().feed(link.feed(encode_line(1, text)))[-1][1]


@pytest.mark.parametrize("chip", WRITES)
def test_the_whole_firmware_runs_under_micropython(chip, tmp_path):
    program = shutil.which("micropython") or shutil.which(
        ROOT / ".tools/micropython/bin/micropython"
    )
    if not program:
        pytest.skip("micropython is not installed")
    shutil.copytree(FIRMWARE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "pdaf_hw").mkdir()
    shutil.copy(framing.__file__, tmp_path / "pdaf_hw")
    (tmp_path / "fake_machine.py").write_text(FAKE_MACHINE)
    requests = (
        b"\xff\x03$3 MO"
        + encode_line(1, "ID")
        + encode_line(2, "MOVE 677")
        + encode_line(3, "MOVE 5000")
    )
    boot = (
        "import sys, fake_machine, settings; sys.modules['machine'] = fake_machine; "
        f"settings.CHIP = '{chip}'; import main"
    )
    result = subprocess.run(
        [program, "-c", boot], cwd=tmp_path, input=requests, capture_output=True, check=True
    )
    assert LineReader().feed(result.stdout) == [
        (0, "ERR FRAME"),
        (1, f"OK pdaf-bridge 1 1.1.0 {chip} 0 {4095 if chip == 'ak7375' else 1023}"),
        (2, "OK 677"),
        (3, "ERR RANGE"),
    ]
    assert result.stderr.decode().split() == WRITES[chip]


def test_a_busy_dw9807_is_waited_for_but_not_for_ever():
    bus, link = make_link("dw9807")
    bus.busy_polls = 3
    assert send_request(link, "MOVE 1") == "OK 1"
    bus.busy_polls = 100
    assert send_request(link, "MOVE 2") == "ERR CHIP"
    assert "030002" not in bus.writes


def test_a_chip_that_returns_is_woken_and_given_its_code_again():
    bus, link = make_link("ak7375")
    send_request(link, "MOVE 677")
    bus.is_present, bus.writes = False, []
    assert send_request(link, "POS") == "ERR CHIP"
    bus.is_present = True
    assert send_request(link, "POS") == "OK 677"
    assert bus.writes == WRITES["ak7375"]


@pytest.mark.parametrize("text", ["MOVE 99", "MOVE 901", "MOVE -1", "MOVE", "MOVE 1 2", "MOVE nan"])
def test_a_bad_move_writes_nothing(text):
    bus, link = make_link("dw9714", (100, 900))
    assert send_request(link, text).startswith("ERR")
    assert bus.writes == []


def test_an_echo_of_its_own_reply_is_not_answered():
    _, link = make_link("dw9714")
    assert link.feed(link.feed(encode_line(1, "ID") + b"$bad\n")) == b""


def test_the_documented_exchange_is_byte_exact():
    _, link = make_link("dw9714")
    pairs = re.findall(r"^> (.*\n)< (.*\n)", (ROOT / "docs/lens-link.md").read_text(), re.M)
    assert len(pairs) >= 4
    for request, reply in pairs:
        assert link.feed(request.encode()) == reply.encode()
