import json
import os
import select
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from support.backends import (  # noqa: F401
    attach_libcamera_sensor,
    connect_to_simulator,
    kernel,
    libcamera_board,
)
from support.fake_pi import FOCUS, IMX708, TINY
from support.fake_scenes import DefocusScene
from support.modules import write_tiny_module

from pdaf_calibration.profile import Profile
from pdaf_hw.drivers.registry import open_camera
from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import InputError
from pdaf_hw.module import load_module
from pdaf_hw.sim.devices.lens_bridge import SimBridge
from pdaf_hw.sim.rig import SimRig
from pdaf_service.cli.commands.doctor import command
from pdaf_service.doctor import inventory
from pdaf_service.doctor import system_checks as system

# ruff: noqa: F811

FAST_MODE = ("--mode", "1536x864")


@pytest.fixture(autouse=True)
def machine(kernel, tmp_path, monkeypatch):
    """A machine with no console and no port, until a test gives it one."""
    state = SimpleNamespace(consoles=tmp_path / "active", units=tmp_path / "units", ports=[])
    state.consoles.write_text("tty1\n")
    state.units.mkdir()
    monkeypatch.setattr(system, "KERNEL_CONSOLES", state.consoles)
    monkeypatch.setattr(system, "SYSTEMD_UNITS_DIRECTORY", state.units)
    monkeypatch.setattr(inventory.list_ports, "comports", lambda: state.ports)
    return state


@pytest.fixture
def pty():
    master, slave = os.openpty()
    yield SimpleNamespace(
        port=os.ttyname(slave), has_input=lambda: select.select([master], [], [], 0)[0]
    )
    os.close(master)
    os.close(slave)


def run_doctor(*arguments):
    result = CliRunner().invoke(
        command, ["--json", *map(str, arguments)], standalone_mode=False, catch_exceptions=False
    )
    report = json.loads(result.stdout)
    assert result.return_value == (0 if report["passed"] else 1)
    assert all(c["fix"] for c in report["checks"] if c["status"] in ("warning", "problem"))
    return report | {
        c["check"]: f"{c['status']}: {c['detail']}; {c['fix']}" for c in report["checks"]
    }


def test_a_healthy_module_3_passes_and_its_lens_is_restored(kernel):
    board = kernel.attach_camera("rp1-cfe", IMX708)
    with SimRig(load_module("imx708")) as rig:
        connect_to_simulator(board, rig)
        report = run_doctor(*FAST_MODE)
    assert report["passed"]
    assert report["signal"].startswith("ok")
    assert report["camera"].startswith("ok: imx708 streams 1536x864 at 30 fps")
    assert report["profile"].startswith("warning") and "pdaf calibrate" in report["profile"]
    assert [(c["module"], c["receiver"]) for c in report["cameras"]] == [("imx708", "rp1-cfe")]
    assert [lens["device"] for lens in report["lenses"]] == [str(board.lens.path)]
    assert board.lens.controls[FOCUS].value == 480


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (bytes(970), "no PD signal"),
        (b"\xff" * 970, "no valid phase grid"),
        (bytes(10) + bytes.fromhex("7c9f6c0000") * 192, "does not follow the lens"),
    ],
    ids=["blank wall", "corrupt", "stuck lens"],
)
def test_each_cause_of_a_missing_signal_is_reported_with_the_contrast_fallback(
    kernel, line, message
):
    kernel.attach_camera("unicam", IMX708).grid_line = lambda: line
    report = run_doctor(*FAST_MODE)
    assert not report["passed"]
    assert message in report["signal"] and "focuses by contrast" in report["signal"]


def test_imaging_pixels_at_the_pd_sites_fail_the_signal_check(kernel, tmp_path):
    stripes = np.convolve(np.random.default_rng(0).uniform(0, 1, 279), np.ones(16), "valid")
    kernel.attach_camera("unicam", TINY).render_image = lambda size: np.tile(
        stripes * 30, (size[1], 1)
    )
    assert (
        "does not follow the lens" in run_doctor("--module", write_tiny_module(tmp_path))["signal"]
    )


@pytest.mark.parametrize(
    ("grid_response", "expected"), [(1, "follows the lens"), (0, "so pdaf focuses by contrast")]
)
def test_the_grid_is_also_checked_under_picamera2(kernel, libcamera_board, grid_response, expected):
    attach_libcamera_sensor(libcamera_board, kernel, IMX708)
    libcamera_board.scene = DefocusScene(load_module("imx708"), (600, 600))
    libcamera_board.scene.grid_response = grid_response
    libcamera_board.readout_ns = 25_000_000
    check = run_doctor(*FAST_MODE)["in-process"]
    assert "under picamera2" in check and expected in check


def test_an_embedded_buffer_is_saved_and_no_other_file_is_replaced(kernel, tmp_path):
    board, path = kernel.attach_camera("unicam", IMX708), tmp_path / "embedded.bin"
    for _ in range(2):
        assert run_doctor(*FAST_MODE, "--save-embedded", path)["embedded"].startswith("ok")
    assert path.read_bytes()[3840:4810] == board.grid_line()
    path.write_text("notes")
    with pytest.raises(InputError):
        run_doctor("--save-embedded", path)
    assert path.read_text() == "notes"


def test_a_dcc_of_the_wrong_sign_is_found(tmp_path):
    nominal = Profile.nominal(load_module("dual-pixel"))
    nominal.model_copy(update={"dcc": ((90.0,),)}).save(tmp_path / "profile.json")
    report = run_doctor("--sim", "--module", "dual-pixel", "--profile", tmp_path / "profile.json")
    assert report["profile"].startswith("ok")
    assert "against the DCC's sign" in report["signal"]


def test_a_busy_camera_is_reported_and_the_lens_is_not_exercised(kernel):
    kernel.attach_camera("unicam", IMX708)
    with open_camera(CameraSettings(mode="1536x864")):
        report = run_doctor()
    assert report["camera"].startswith("problem") and "in use by" in report["camera"]
    assert report["signal"].startswith("skipped")


def test_a_configuration_names_the_lens_and_a_profile_that_is_missing(tmp_path):
    with SimBridge(lambda code: None, (0, 1023), 200) as bridge:
        (tmp_path / "pdaf.toml").write_text(
            f'camera.module = "imx708"\nlens.port = "{bridge.port}"\nfocus.profile = "unit.json"\n'
            'host.port = "/dev/no-such-port"'
        )
        report = run_doctor("--config", tmp_path / "pdaf.toml")
    assert report["lens"].startswith("ok") and "at 200" in report["lens"]
    assert report["profile"].startswith(f"problem: {tmp_path / 'unit.json'}")
    assert report["camera"].startswith("problem: no camera found")
    assert report["host"].startswith("problem")


def test_only_the_port_named_as_the_lens_is_written_to(machine, pty):
    machine.ports.append(SimpleNamespace(device=pty.port, description="Pico", serial_number="E6"))
    assert run_doctor()["ports"] == [{"device": pty.port, "description": "Pico", "serial": "E6"}]
    run_doctor("--host-port", pty.port)
    assert not pty.has_input()
    assert "no valid reply" in run_doctor("--lens", pty.port)["lens"]
    assert pty.has_input()


@pytest.mark.parametrize("by", ["kernel", "getty"])
def test_a_console_on_a_named_port_is_a_problem_and_is_not_written_to(machine, tmp_path, by):
    uart, alias = tmp_path / "ttyAMA0", tmp_path / "serial0"
    uart.touch()
    alias.symlink_to(uart)
    assert run_doctor("--lens", alias)["console"].startswith("ok")
    if by == "kernel":
        machine.consoles.write_text("ttyAMA0 tty1\n")
    else:
        (machine.units / "invocation:serial-getty@ttyAMA0.service").symlink_to("an id")
    assert run_doctor()["console"].startswith("warning")
    report = run_doctor("--lens", alias)
    assert report["console"].startswith("problem") and "raspi-config" in report["console"]
    assert report["lens"].startswith("skipped")


@pytest.mark.parametrize(
    ("members", "fix"), [([], "sudo usermod -aG video pi"), (["pi"], "older than your membership")]
)
def test_a_node_that_the_user_may_not_open_names_its_group(tmp_path, monkeypatch, members, fix):
    group = SimpleNamespace(gr_name="video", gr_gid=44, gr_mem=members)
    monkeypatch.setattr(system.os, "access", lambda *_: False)
    monkeypatch.setattr(system.grp, "getgrgid", lambda _: group)
    monkeypatch.setattr(system.pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="pi"))
    check = system.check_permissions([tmp_path])
    assert check.status == "failed"
    assert fix in check.hint


def test_a_picamera2_broken_by_pips_numpy_is_explained(tmp_path, monkeypatch):
    (tmp_path / "picamera2.py").write_text("raise ValueError('numpy.dtype size changed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "picamera2", raising=False)
    check = run_doctor()["picamera2"]
    assert check.startswith("warning") and "pip uninstall numpy" in check


def test_the_default_output_is_a_table(run_cli):
    result = run_cli("pdaf", "doctor", "--sim", "--module", "dual-pixel")
    assert result.returncode == 0
    assert "ok        signal" in result.stdout and "fix: run `pdaf calibrate`" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--module", "imx999"], "no module 'imx999'"),
        (["--module", "imx258", "--mode", "1048x780"], "not described at 1048x780"),
        (["--sim", "--lens", "/dev/null"], "--sim cannot be used with"),
        (["--gain", "2"], "gain needs exposure_ms"),
    ],
)
def test_bad_options_are_bad_input_and_not_failed_checks(arguments, message):
    with pytest.raises(InputError, match=message):
        run_doctor(*arguments)
