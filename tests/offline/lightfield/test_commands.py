import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.lightfields import (
    CARD,
    FAR,
    NEAR,
    make_card_field,
    save_constant_detector,
    to_view_array,
)

from pdaf_hw.devices import Frame
from pdaf_hw.module import Module
from pdaf_hw.sim.devices.grbl_stage import SimStage
from pdaf_hw.storage.sweep import ReplayLens, Sweep
from pdaf_offline import cli
from pdaf_offline.lightfield import Geometry, focal_stack, load_light_field
from pdaf_offline.lightfield.acquisition.cameras import RenderedCamera
from pdaf_offline.lightfield.sim import scenes
from pdaf_offline.lightfield.sim.real_cameras import PlenopticCamera
from pdaf_service.cli.options.hardware import Hardware


@pytest.fixture
def lightfield(tmp_path, monkeypatch, capsys):
    """Runs a command here, beside `card.npy`; in this process, since torch is slow to import."""
    monkeypatch.chdir(tmp_path)
    np.save("card.npy", to_view_array(make_card_field()))

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["pdaf-offline", "lightfield", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        out, error = capsys.readouterr()
        assert stopped.value.code == status, error
        return error if status else json.loads(out) if "--json" in line else out

    return run


def test_depth_writes_maps_the_right_way_up(lightfield):
    views = np.load("card.npy")
    np.save("top.npy", views[:, :, 24:])
    geometry = "--baseline-mm 2 --focal-px 500 --focus-m 1"
    report = lightfield(
        f"depth top.npy --out d.pfm --metres m.pfm --picture d.png {geometry} --json"
    )
    disparity, metres = (np.asarray(Image.open(name)) for name in ("d.pfm", "m.pfm"))
    assert disparity[[10, 50], 48] == pytest.approx([NEAR, FAR], abs=0.07)
    assert metres[10, 48] == pytest.approx(1 / (1 + NEAR), rel=0.03)
    assert report["seconds"] > 0
    assert Image.open("d.png").width > 300


def test_refocus_writes_what_the_name_asks_for(lightfield, tmp_path):
    lightfield("refocus card.npy --disparity -0.5 --out one.png")
    expected = focal_stack(make_card_field(), [-0.5])[0]
    assert np.asarray(Image.open("one.png")) / 255 == pytest.approx(expected, abs=0.003)
    lightfield("refocus card.npy --range -0.5 1 --layers 4 --out stack.npy")
    assert np.load("stack.npy")[0] == pytest.approx(expected, abs=0.003)
    assert len(lightfield("refocus card.npy --layers 3 --out stack --json")["disparities"]) == 3
    assert len(list(tmp_path.glob("stack/layer_*.png"))) == 3
    assert Image.open("stack/refocus.gif").n_frames == 4


def test_locate_keeps_a_detectors_label_as_text(lightfield, tmp_path):
    label = r"[/b] $\oops$ :smile:"
    table = np.zeros((5, 84))
    table[:, 0] = 48, 48, CARD.width, CARD.height, 0.9
    save_constant_detector("yolo.onnx", table, [label], side=96)
    (located,) = lightfield("locate card.npy --detector yolo.onnx --json")["objects"]
    assert (located["label"], located["box"]) == (label, list(CARD))
    assert located["disparity"] == pytest.approx(NEAR, abs=0.03)
    assert "[/b]" in lightfield("locate card.npy --detector yolo.onnx --pictures out")
    assert len(list(tmp_path.glob("out/*.png"))) == 3


def test_a_simulated_capture_recovers_its_distances(lightfield):
    truth = lightfield("capture --sim --grid 3x3 --out room --json")["truth"]
    boxes = " ".join("--box " + ",".join(map(str, item["box"])) for item in truth)
    located = lightfield(f"locate room {boxes} --json")["objects"]
    assert [item["distance_m"] for item in located] == pytest.approx([1.1, 0.7], rel=0.03)


def test_views_and_sweeps_can_be_read_back(lightfield, tmp_path):
    assert lightfield("views card.npy --out views --json")["grid"] == [5, 5]
    assert np.array_equal(to_view_array(load_light_field("views")), np.load("card.npy"))
    report = lightfield("to-sweep views --positions 4 --out sweep --json")
    sweep = Sweep(tmp_path / "sweep")
    assert (sweep.codes, sweep.manifest.dcc) == ([0, 200, 400, 600], report["dcc"])


def test_views_reports_and_stores_a_lenslet_calibration(lightfield):
    raw, white, _ = PlenopticCamera(7.3).render_images(make_card_field())
    Image.fromarray(raw).save("raw.tif")
    Image.fromarray(white).save("white.tif")
    command = "views raw.tif --white-image white.tif --save-calibration camera.npz"
    assert "square lenslet grid" in lightfield(command)
    report = lightfield(f"{command} --json")
    assert report["lenslet_pitch_px"] == pytest.approx(7.3, abs=0.01)
    assert lightfield("views raw.tif --calibration camera.npz --json") == report
    command = "refocus raw.tif --white-image white.tif --disparity 0 --out white.tif"
    assert "is an input" in lightfield(command, status=2)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("depth missing --out d.pfm", "missing: No such file"),
        ("depth card.npy --out d.png", "must end in .pfm"),
        ("depth card.npy --out nowhere/d.pfm", "nowhere does not exist"),
        ("depth card.npy --out d.pfm --metres m.pfm", "needs the geometry"),
        ("depth card.npy --out d.pfm --range 2 -2", "LOW must be below HIGH"),
        ("depth card.npy --out d.pfm --range -900 900", "stay in the frame"),
        ("depth card.npy --out d.pfm --baseline-mm 3", "need both"),
        ("refocus card.npy --out card.npy", "is an input"),
        ("refocus card.npy --out a.png", "give one --disparity"),
        ("refocus card.npy --out a.png --disparity nan", "not a finite number"),
        ("locate card.npy --box 1,2,3", "is not X,Y,W,H"),
        ("locate card.npy --box 0,0,40,40 --range -900 900", "frame"),
        ("to-sweep card.npy --out .", "not empty"),
        ("views card.npy --save-calibration c.npz", "needs a raw lenslet image"),
        ("views card.npy --bayer rggb", "need a raw lenslet image"),
        ("capture --out room", "or --sim"),
        ("capture --sim --out room --grid 99x99", "grid"),
    ],
)
def test_bad_input_gets_one_line(lightfield, line, expected_message):
    (message,) = lightfield(line, status=2).splitlines()
    assert expected_message in message


def test_a_capture_with_the_boards_camera_scales_the_focal_length(lightfield, monkeypatch):
    scene = scenes.make_room_scene(192, 144, Geometry(focal_px=200, baseline_m=0.008))
    module = Module(name="quarter", sensor=(768, 576), frame_delay=0)
    lens = ReplayLens((0, 600), 123)

    with SimStage(speed=200) as stage:
        rendered = RenderedCamera(scene, stage)

        def capture():
            frame = Frame()
            frame.read_image = lambda _: (
                64 + 959 * (rendered.capture_image()[..., 1] / 255) ** 2.2
            ).round()
            return frame

        camera = SimpleNamespace(module=module, capture=capture, get_time_ns=lambda: 0)
        monkeypatch.setattr(Hardware, "open", lambda _: nullcontext((camera, lens)))
        options = f"--stage {stage.port} --focal-mm 1.6 --pixel-um 2 --settle-ms 5 --lens-code 77"
        report = lightfield(f"capture --out real --grid 3x3 --baseline-mm 8 {options} --json")
    assert (report["focal_px"], lens.position) == (200, 77)
    (sign,) = lightfield("locate real --box 27,52,66,66 --json")["objects"]
    assert sign["distance_m"] == pytest.approx(0.7, rel=0.03)
