"""The focus loop and the command handler, stepped one frame at a time."""

from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
from support.daemon_process import IN_FOCUS, wait_until
from support.in_process_service import InProcessService, SyntheticSource
from support.synthetic_camera import Condition

from pdaf_hw.drivers.settings import CameraSettings
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.framing import encode_line
from pdaf_hw.module import load_module
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.window import Window
from pdaf_models.detection.boxes import PixelBox
from pdaf_service.controller import FocusRange, FocusSpeed, Pause
from pdaf_service.daemon.config import Config
from pdaf_service.daemon.device_factory import SimSource
from pdaf_service.daemon.rotation import rotate_window
from pdaf_service.daemon.service import Daemon
from pdaf_service.protocol.messages import Sharpness, Subject
from pdaf_service.protocol.native import NativeSession
from pdaf_service.subjects.selection import Priority

MISS_CODES = 33


@pytest.fixture(autouse=True)
def skip_retry_delays(monkeypatch):
    monkeypatch.setattr("pdaf_service.daemon.loop.RETRY_INTERVAL_S", 0)
    monkeypatch.setattr("pdaf_service.daemon.loop.LENS_CHECK_INTERVAL_S", 0)


@pytest.fixture
def service():
    with InProcessService() as opened:
        yield opened


class PowerLossSource(SimSource):
    """The real simulator on a virtual clock. Its lens returns to code 0 when it loses power."""

    def __init__(self, seed):
        self.rig = SimRig(load_module("imx708"), seed=seed)
        super().__init__(self.rig, CameraSettings())

    def cut_power(self, outage):
        if outage == "bridge restart":
            self._bridge.reboot()
        else:  # the bridge, like a V4L2 lens, still reports its last code
            self.rig.coil.drive(0)

    def fail_next_frame(self):
        def raise_error(timeout_s):
            raise DeviceError("the camera is disconnected")

        self.rig.camera.capture = raise_error


@pytest.mark.parametrize("outage", ["bridge restart", "camera fault", "standby"])
def test_focused_is_withdrawn_and_true_again_after_the_lens_position_was_lost(outage):
    source = PowerLossSource(seed=1)
    focus = {"mode": "continuous", "controller": "actor"}
    with source, InProcessService(source, focus=focus) as service:
        assert service.run_frames(20).state == "focused"
        if outage == "standby":
            service.send_request("STANDBY on")
        elif outage == "camera fault":
            source.fail_next_frame()
        source.cut_power(outage)
        states = [service.run_frames().state]
        service.handler.set_standby(False)
        for _ in range(30):
            states.append(service.run_frames().state)
            if states[-1] == "focused":
                true_code = source.rig.camera.last_exposure.compute_mean_code()
                assert true_code == pytest.approx(source.rig.in_focus_code(), abs=MISS_CODES / 2)
        assert states[0] != "focused" == states[-1]


@pytest.mark.parametrize("controller", ["actor", "linear", "libcamera", "contrast"])
def test_a_triggered_cycle_reports_focused_only_with_the_lens_at_rest(controller):
    with InProcessService(focus={"controller": controller}) as service:
        status = service.run_cycle()
        assert (status.state, status.moving) == ("focused", False)
        assert service.run_frames(5).lens == status.lens == service.source.driven[-1]


def test_a_missing_grid_falls_back_to_contrast_and_the_status_says_so():
    with InProcessService(focus={"controller": "actor"}) as service:
        assert service.run_frames(5).source == "phase"
        service.source.condition = Condition.NO_GRID
        status = service.run_cycle()
        assert (status.state, status.fault, status.source) == ("focused", "none", "contrast")
        assert status.lens == pytest.approx(IN_FOCUS, abs=MISS_CODES)
        service.source.condition = Condition.GOOD
        assert service.run_frames(2).source == "phase"


def test_a_stopped_camera_is_no_fault_and_the_lens_still_moves(service):
    service.source.condition = Condition.STOPPED
    service.send_request("MOVE code 600")
    status = service.run_frames(3)
    assert (status.state, status.moving, service.source.driven[-1]) == ("idle", False, 600)


def test_the_tracking_requests_reach_the_engine(service):
    assert service.send_request("PAUSE immediate").startswith("ERR MODE")
    for text in ("MODE continuous", "SPEED fast", "RANGE macro", "TRANSITION 2", "HOLD 0.5"):
        assert service.send_request(text).startswith("OK")
    for text in (
        "PRIORITY nearest",
        "TRACK on",
        "WINDOWS 0,0,.5,.5,9 .5,.5,.5,.5",
        "PAUSE deferred",
    ):
        assert service.send_request(text).startswith("OK")
    state, selector = service.handler.engine.controller.snapshot, service.handler.engine.selector
    assert (state.speed, state.focus_range) == (FocusSpeed.FAST, FocusRange.MACRO)
    assert (state.transition_time_s, state.hold_time_s, state.pause) == (2, 0.5, Pause.DEFERRED)
    assert (selector.priority, selector.is_tracking_enabled) == (Priority.NEAREST, True)
    assert [entry.weight for entry in selector.windows] == [9, 1]


def test_a_pause_holds_the_lens_until_it_is_resumed():
    with InProcessService(focus={"mode": "continuous", "controller": "actor"}) as service:
        service.run_frames(30)
        service.send_request("PAUSE immediate")
        service.source.in_focus = 550
        status = service.run_frames(60)
        assert (status.lens, status.state) == (pytest.approx(IN_FOCUS, abs=10), "idle")
        service.send_request("PAUSE resume")
        assert service.run_frames(60).lens == pytest.approx(550, abs=10)


@pytest.mark.parametrize(("sensitivity", "is_held"), [("normal", False), ("low", True)])
def test_low_sensitivity_ignores_a_longer_occlusion(sensitivity, is_held):
    focus = {"mode": "continuous", "controller": "actor", "sensitivity": sensitivity}
    with InProcessService(focus=focus) as service:
        service.run_frames(40)
        service.source.in_focus = 900
        assert (abs(service.run_frames(24).lens - IN_FOCUS) < 10) == is_held


def test_a_move_with_manual_leaves_continuous_mode():
    with InProcessService(focus={"mode": "continuous"}) as service:
        assert service.send_request("MOVE code 500 manual").startswith("OK lens=500")
        assert (service.run_frames(5).mode, service.source.driven[-1]) == ("manual", 500)


def test_libcamera_controls_are_reflected_in_the_status(service):
    service.set_controls({"AfMode": 1, "AfTrigger": 0, "AfSpeed": 1})
    with pytest.raises(InputError, match="AfRange"):
        service.set_controls({"AfMode": 2, "AfRange": 9})
    status = service.run_frames(30)
    assert (status.mode, status.cycle, status.state) == ("auto", 1, "focused")
    assert service.get_settings().speed == "fast"


@pytest.mark.parametrize(
    ("rotation", "sensor_sides"),
    [
        (None, (0.6, 0.4, 0.3, 0.4)),
        (0, (0.1, 0.2, 0.3, 0.4)),
        (90, (0.2, 0.6, 0.4, 0.3)),
        (270, (0.4, 0.1, 0.4, 0.3)),
    ],
)
def test_windows_are_in_the_coordinates_of_the_rotated_image(rotation, sensor_sides):
    with InProcessService(image={"rotation": rotation}) as service:
        assert service.send_request("WINDOW .1 .2 .3 .4") == "OK window=0.100,0.200,0.300,0.400"
        (entry,) = service.handler.engine.selector.windows
        assert astuple(entry.window) == pytest.approx(sensor_sides)


def test_window_rotation_matches_image_rotation():
    image = np.zeros((10, 20))
    image[2:6, 2:8] = 1
    rows, columns = rotate_window(Window(0.1, 0.2, 0.3, 0.4), 90).get_cell_slices(10, 20)
    assert np.rot90(image, -1)[rows, columns].sum() == image.sum() == 24


def test_sharpness_is_measured_after_the_move_and_peaks_in_focus(service):
    values = []
    for code in (600, IN_FOCUS, 760):
        service.send_request(f"MOVE code {code}")
        result = Sharpness.from_text(service.send_request("SHARPNESS"))
        assert not result.moving
        values.append(result.sharpness)
    assert 0 < values[0] < values[2] < values[1]


def test_standby_releases_both_devices_and_keeps_the_settings(service):
    source = service.source
    service.send_request("MOVE code 600")
    assert service.send_request("EXPOSURE 8 2") == "OK exposure_ms=8.000 gain=2.000"
    assert service.send_request("STANDBY on") == "OK standby=1"
    assert (source.camera.is_closed, source.lens.is_closed, source.driven[-1]) == (True, True, 445)
    assert service.send_request("TRIGGER").startswith("ERR STANDBY")
    service.send_request("STANDBY off")
    assert service.run_frames(3).state == "idle"
    assert (source.camera.exposure, source.driven[-1]) == ((8, 2), 600)


def test_a_daemon_without_hosts_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    states = []

    def record_state(frame, result):
        states.append(result.state)

    with Daemon(Config(), SyntheticSource(), serve_hosts=False, on_result=record_state) as daemon:
        daemon.run(lambda: len(states) == 20)
    assert (states[-1], list(tmp_path.iterdir())) == ("focused", [])


def test_detected_subjects_are_reported_in_the_users_image_and_a_loss_is_an_event(monkeypatch):
    class FixedDetector:
        def detect_objects(self, image):
            height, width = image.shape[:2]
            box = PixelBox(0.3 * width, 0.35 * height, 0.25 * width, 0.3 * height)
            return [SimpleNamespace(label="tennis ball", score=0.9, box=box)]

    monkeypatch.setattr("pdaf_service.subjects.detection.load_detector", lambda _: FixedDetector())
    source = PowerLossSource(seed=1)
    tables = {"detector": {"max_rate_hz": 0.1}, "image": {"rotation": 180}}
    with source, InProcessService(source, focus={"mode": "continuous"}, **tables) as service:
        session = NativeSession(service)
        session.receive_bytes(encode_line(1, "SUBSCRIBE subject"))
        wait_until(lambda: b"subject=tracking" in service.run_session(session, 1))
        subject = Subject.from_text(service.send_request("SUBJECT 0"))
        assert (subject.label, subject.selected) == ("tennis_ball", True)
        assert subject.box == pytest.approx((0.3, 0.35, 0.25, 0.3), abs=0.02)
        assert Window(*service.get_tracking().window).centre == pytest.approx(
            (0.425, 0.5), abs=0.03
        )
        source.rig.set_scene(procedural_scene(5, "objects", 0.01))
        assert b"EVT SUBJECT subject=lost lost_count=1" in service.run_session(session, 20)
