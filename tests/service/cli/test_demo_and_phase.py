import json

import numpy as np
import pytest
from PIL import Image
from support.sweeps import write_sweep

from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.storage.sweep import assemble_planes
from pdaf_hw.window import FULL_FRAME
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY


def parse_results(finished):
    assert finished.returncode == 0, finished.stderr
    return [json.loads(line) for line in finished.stdout.splitlines()]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    return directory, write_sweep(directory, step=10)


@pytest.mark.parametrize("controller", ["actor", "paper"])
def test_the_demo_focuses_and_draws_it(run_cli, tmp_path, controller):
    image_path = tmp_path / "demo.png"
    (result,) = parse_results(
        run_cli("pdaf", "demo", "--json", "--controller", controller, "--picture", image_path)
    )
    assert result["state"] == "focused"
    assert (
        abs(result["lens"] - result["in_focus"]) <= 37.5 < abs(result["start"] - result["in_focus"])
    )
    assert result["frames"] == len(result["trace"])
    assert Image.open(image_path).width > 900


def test_the_demo_focuses_on_a_real_photograph(run_cli, shared_data):
    directory = shared_data / "rgbd" / "Motorcycle"
    scene = "--scene", directory / "im0.png", "--depth", directory / "disp0GT.pfm"
    (result,) = parse_results(run_cli("pdaf", "demo", "--json", *scene))
    assert result["state"] == "focused"
    assert abs(result["lens"] - result["in_focus"]) <= 37.5


def test_focus_replays_a_sweep_from_each_start(run_cli, sweep):
    directory, in_focus = sweep
    lines = parse_results(
        run_cli("pdaf", "focus", "--sweep", directory, "--start", 0, "--start", 600, "--json")
    )
    assert [(line["start"], line["state"]) for line in lines] == [(0, "focused"), (600, "focused")]
    assert all(abs(line["lens"][-1] - in_focus) <= 20 for line in lines)


def test_a_raw_frame_and_its_assembled_images_give_one_phase(run_cli, tmp_path):
    with SimRig(load_module("chan2019"), start_code=550) as rig:
        frame = rig.camera.capture()
        np.pad(frame.render_raw_buffer(), ((0, 0), (0, 28))).tofile(tmp_path / "frame.raw")
        for name, pixels in zip("lr", assemble_planes(frame.read_planes(FULL_FRAME)), strict=True):
            Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        expected = (550 - rig.in_focus_code()) / 220
    common = "pdaf", "phase", "--layout", "chan2019", "--grid", "4x3", "--json"
    (raw,) = parse_results(run_cli(*common, "--raw", tmp_path / "frame.raw", "--stride", 4128))
    (images,) = parse_results(
        run_cli(*common, tmp_path / "l.png", tmp_path / "r.png", "--map", tmp_path / "map.png")
    )
    assert raw == images
    assert raw["shift"] == pytest.approx(expected, rel=0.2)
    assert np.shape(raw["grid"]) == (3, 4)


@pytest.mark.parametrize(
    ("suffix", "mode"), [("png", "L"), ("png", "RGBA"), ("TIF", "I;16"), ("bmp", "RGB")]
)
def test_dense_images_read_alike_in_any_format(run_cli, tmp_path, suffix, mode):
    coarse = np.random.default_rng(0).integers(255, size=(20, 40), dtype=np.uint8)
    scene = Image.fromarray(coarse).resize((320, 160), Image.Resampling.BICUBIC)
    paths = [tmp_path / f"côté {name}.{suffix}" for name in "lr"]
    for path, left_edge in zip(paths, (10, 7), strict=True):
        scene.crop((left_edge, 0, left_edge + 300, 160)).convert(mode).save(path)
    (result,) = parse_results(run_cli("pdaf", "phase", *paths, "--json"))
    assert result["shift"] == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("phase --raw {junk} --layout chan2019", "has 4 bytes"),
        ("phase --raw {junk} --layout {junk}", "junk"),
        ("phase --raw {junk} --layout imx708", "no PD pixels"),
        ("phase {junk} {junk}", "not an image"),
        ("phase {junk} missing.png --grid 3", "12x8"),
        ("demo --model {junk}", "not an ONNX model"),
        ("demo --model {paper}", "for the controller 'paper'"),
        ("demo --controller best", "use one of"),
        ("focus --sweep {sweep} --start 601", "outside the range"),
        ("focus --sweep {sweep} --start 0 --profile {junk}", "junk"),
        ("focus --sweep nowhere --start 0", "No such file"),
    ],
)
def test_bad_input_gets_one_line(run_cli, tmp_path, sweep, arguments, message):
    (junk := tmp_path / "junk").write_text("junk")
    paths = {"junk": junk, "sweep": sweep[0], "paper": SHIPPED_ACTORS_DIRECTORY / "paper.onnx"}
    finished = run_cli("pdaf", *(word.format(**paths) for word in arguments.split()))
    assert (finished.returncode, finished.stdout, finished.stderr.count("\n")) == (2, "", 1)
    assert message in finished.stderr


def test_bench_reports_both_sides(run_cli):
    (result,) = parse_results(run_cli("pdaf", "bench", "--frames", 10, "--json"))
    for row in result.values():
        assert row["ratio"] == row["peer_median_us"] / row["median_us"]
    assert {"measure_phase", "raw_to_lens"} <= result.keys()
