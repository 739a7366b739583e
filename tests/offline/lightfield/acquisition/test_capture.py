import contextlib

import numpy as np
import pytest

from pdaf_hw.drivers.grbl_stage import GrblStage
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import load_module
from pdaf_hw.sim.devices.grbl_stage import TRAVEL_MM, SimStage
from pdaf_hw.sim.rig import SimRig
from pdaf_offline.lightfield import Capture, CapturePlan, load_light_field, locate_objects
from pdaf_offline.lightfield.acquisition.cameras import BoardCamera, RenderedCamera
from pdaf_offline.lightfield.sim import scenes

SPEED = 200
PLAN = CapturePlan(grid=(5, 3), baseline_mm=8, focal_px=200)
SCENE = scenes.make_room_scene(192, 144, PLAN.geometry)


def run_capture(directory, sim, camera, plan=PLAN, stop_after=None):
    """Returns the light field, or None if interrupted, and the number of images captured."""
    images = []

    def capture_image():
        if len(images) == stop_after:
            raise KeyboardInterrupt
        images.append(camera.capture_image())
        return images[-1]

    sim.reset()
    home = plan.centre_mm is not None
    with GrblStage(sim.port, home=home) as stage, contextlib.suppress(KeyboardInterrupt):
        return Capture(directory, plan, stage, capture_image, settle_s=0.4 / SPEED).run(), len(
            images
        )
    return None, len(images)


def assert_distances(directory):
    located = locate_objects(
        load_light_field(directory), boxes=[item.box for item in SCENE.objects]
    )
    assert [item.distance_m for item in located] == pytest.approx([1.1, 0.7], rel=0.03)


@pytest.fixture
def sim():
    with SimStage(speed=SPEED) as stage:
        yield stage


def test_a_rotated_camera_still_gives_true_distances(tmp_path, sim):
    run_capture(tmp_path, sim, RenderedCamera(SCENE, sim, rotation_degrees=(2, -3, 8)))
    assert_distances(tmp_path)
    assert sim.carriage_mm == pytest.approx([0, 0], abs=0.4)


def test_a_camera_on_its_side_only_renames_the_views(tmp_path, sim):
    camera = RenderedCamera(SCENE, sim)
    upright = camera.capture_image
    camera.capture_image = lambda: np.rot90(upright())
    field, _ = run_capture(tmp_path, sim, camera)
    assert (field.bounds.width, *np.ptp(field.offsets, axis=0)) == (144, 2, 4)
    (wall,) = locate_objects(field, boxes=[(10, 150, 35, 35)])
    assert wall.distance_m == pytest.approx(1.6, rel=0.03)


def test_an_interrupted_capture_resumes_after_the_controller_restarts(tmp_path, sim):
    camera = RenderedCamera(SCENE, sim)
    run_capture(tmp_path, sim, camera, stop_after=7)
    with pytest.raises(InputError, match="unfinished capture"):
        load_light_field(tmp_path)
    with pytest.raises(InputError, match="begun with baseline_mm 8"):
        run_capture(tmp_path, sim, camera, PLAN.model_copy(update={"baseline_mm": 2}))
    assert run_capture(tmp_path, sim, camera)[1] == 15 - 7 + 1
    assert_distances(tmp_path)
    with pytest.raises(InputError, match="finished light field"):
        run_capture(tmp_path, sim, camera)


def move_stage(sim, x_mm, y_mm, home=False):
    sim.reset()
    with GrblStage(sim.port, home=home) as stage:
        stage.move_to(x_mm, y_mm)


def test_a_resume_is_refused_if_the_stage_was_moved(tmp_path, sim):
    camera = RenderedCamera(SCENE, sim)
    run_capture(tmp_path, sim, camera, stop_after=3)
    move_stage(sim, 0, 4)
    with pytest.raises(InputError, match="the stage or the scene has moved"):
        run_capture(tmp_path, sim, camera)
    assert len(list((tmp_path / "raw").iterdir())) == 3


def test_a_move_that_was_never_made_is_allowed_for(tmp_path, sim):
    camera = RenderedCamera(SCENE, sim)
    run_capture(tmp_path, sim, camera, stop_after=3)
    move_stage(sim, -PLAN.baseline_mm, 0)
    run_capture(tmp_path, sim, camera)
    assert_distances(tmp_path)


def test_a_homed_stage_resumes_from_anywhere(tmp_path):
    plan = PLAN.model_copy(update={"centre_mm": (TRAVEL_MM, TRAVEL_MM)})
    with SimStage(speed=5 * SPEED, homing=True) as sim:
        camera = RenderedCamera(SCENE, sim)
        run_capture(tmp_path, sim, camera, plan, stop_after=4)
        move_stage(sim, 33, 71, home=True)
        run_capture(tmp_path, sim, camera, plan)
    assert_distances(tmp_path)


def test_a_camera_that_does_not_move_is_reported(tmp_path, sim):
    with SimStage() as still, pytest.raises(InputError, match="nothing moved"):
        run_capture(tmp_path, sim, RenderedCamera(SCENE, still))


def test_other_files_are_not_captured_over(tmp_path, sim):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(InputError, match="not empty"):
        run_capture(tmp_path, sim, RenderedCamera(SCENE, sim))


def test_the_board_camera_records_colour_and_detects_a_lens_reset(monkeypatch):
    with SimRig(load_module("chan2019")) as rig:
        board = BoardCamera(rig.camera, rig.lens, 250)
        image = board.capture_image()
        assert (rig.lens.position, image.dtype, image.shape[2]) == (250, np.uint16, 3)
        assert image.std() > 500

        def raise_restart_error():
            raise DeviceError("the bridge has restarted")

        monkeypatch.setattr(rig.lens, "check", raise_restart_error)
        with pytest.raises(DeviceError, match="restarted"):
            board.capture_image()
