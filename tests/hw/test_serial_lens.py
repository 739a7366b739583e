import errno
import random

import pytest

from pdaf_hw import serial_lens
from pdaf_hw.errors import DeviceError
from pdaf_hw.framing import encode_line
from pdaf_hw.serial_lens import MAX_ATTEMPTS, SerialLens, encode_move_request
from pdaf_hw.sim.devices.lens_bridge import SimBridge


@pytest.fixture
def driven():
    return []


@pytest.fixture
def bridge(driven):
    with SimBridge(driven.append, (10, 4095), 300) as bridge:
        yield bridge


@pytest.fixture
def lens(bridge, driven):
    with SerialLens(bridge.port) as lens:
        driven.clear()
        yield lens


def test_it_learns_the_range_and_position_from_the_bridge(lens):
    assert (lens.name, lens.code_range, lens.position) == ("ak7375", (10, 4095), 300)


def test_a_move_reaches_the_dac_before_it_returns(lens, driven):
    for code in (10, 4095, 601):
        lens.move(code)
        assert driven[-1] == lens.position == code
    lens.check()
    assert encode_move_request(7, 601) == encode_line(7, "MOVE 601")


def test_noise_costs_retries_but_never_a_wrong_code(bridge, lens, driven, monkeypatch):
    monkeypatch.setattr(serial_lens, "REPLY_TIMEOUT_S", 5)
    rng = random.Random(0)
    bridge.cable = lambda data: bytes(
        b ^ 1 if b > 0x2F and rng.random() < 0.01 else b for b in data
    )
    for code in range(100, 200):
        lens.move(code)
    assert list(dict.fromkeys(driven)) == list(range(100, 200))
    assert lens.retries > 0
    assert lens.crc_errors > 0


def test_a_silent_bridge_times_out_and_may_recover(bridge, lens):
    bridge.cable = lambda data: b""
    with pytest.raises(DeviceError, match="no valid reply"):
        lens.move(50)
    assert (lens.is_position_known, lens.retries) == (False, MAX_ATTEMPTS - 1)
    bridge.cable = bytes
    lens.move(50)


@pytest.mark.parametrize("code", [50, 300], ids=["elsewhere", "at the rest code"])
@pytest.mark.parametrize("action", [SerialLens.check, lambda lens: lens.move(60)])
def test_a_restart_makes_the_position_unknown_until_the_next_move(bridge, lens, code, action):
    lens.move(code)
    bridge.reboot()
    with pytest.raises(DeviceError, match="restarted"):
        action(lens)
    assert not lens.is_position_known
    with pytest.raises(DeviceError):
        lens.check()
    lens.move(70)
    lens.check()
    assert lens.crc_errors == 0


def test_a_write_that_completes_late_is_not_a_fault(lens, driven, monkeypatch):
    monkeypatch.setattr(lens._serial, "_write_timeout", 1e-9)
    lens.move(50)
    assert driven == [50]


def test_an_unplugged_bridge_is_a_device_error(bridge, lens):
    bridge.close()
    with pytest.raises(DeviceError, match="link is down"):
        lens.move(50)


def test_a_second_user_of_the_port_is_refused(bridge, lens):
    with pytest.raises(DeviceError) as raised:
        SerialLens(bridge.port)
    assert raised.value.errno == errno.EBUSY
    lens.check()


def test_a_missing_port_and_a_plain_file_are_named(tmp_path):
    with pytest.raises(DeviceError, match="No such file"):
        SerialLens(str(tmp_path / "gone"))
    (tmp_path / "plain").touch()
    with pytest.raises(DeviceError, match="not a serial port"):
        SerialLens(str(tmp_path / "plain"))
