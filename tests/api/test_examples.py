"""Each program in examples/, unmodified, on the real picamera2."""

import io
import runpy
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from support.backends import attach_camera_module_3, kernel  # noqa: F401
from support.backends import libcamera_board as board  # noqa: F401

# ruff: noqa: F811

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_with_arguments(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_with_arguments


def measure_sharpness(grey):
    return np.diff(cv2.resize(grey, (576, 324), interpolation=cv2.INTER_AREA).astype(float)).std()


def render_focused_image(board):
    return board.scene.render_luma(board.scene.focus_codes[0], ((0, 1), (0, 1)), (576, 324))


def test_the_recorder_writes_a_video_that_comes_into_focus(board, kernel, run_example, tmp_path):
    attach_camera_module_3(board, kernel, (700, 700), "rp1-cfe")
    output = run_example("recorder.py", tmp_path / "video.mp4", "--seconds", 1.5)
    assert "focusing by phase" in output
    with av.open(tmp_path / "video.mp4") as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode()]
    assert frames[0].shape == (720, 1280)
    assert measure_sharpness(frames[-1]) > 2 * measure_sharpness(frames[0])


def test_the_scanner_saves_a_sharp_full_size_page_and_overwrites_none(
    board, kernel, run_example, tmp_path, monkeypatch
):
    attach_camera_module_3(board, kernel, (820, 820), "rp1-cfe")
    (tmp_path / "page-001.jpg").write_text("an earlier page")
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    run_example("document_scanner.py", tmp_path)
    assert (tmp_path / "page-001.jpg").read_text() == "an earlier page"
    page = np.asarray(Image.open(tmp_path / "page-002.jpg").convert("L"))
    assert page.shape == (2592, 4608)
    assert measure_sharpness(page) > 0.8 * measure_sharpness(render_focused_image(board))


def test_the_detector_example_focuses_on_a_code_outside_the_centre(board, kernel, run_example):
    attach_camera_module_3(board, kernel, (500, 450), "rp1-cfe")
    code = np.pad(cv2.QRCodeEncoder.create().encode("pdaf"), 1, constant_values=255)
    code = code.repeat(4, axis=0).repeat(4, axis=1)[::-1, ::-1]
    board.scene.split = 0.38
    board.scene.texture[100 : 100 + len(code), 102 : 102 + len(code)] = 80 + code * 2.5
    last_line = run_example("detector_focus.py", "--frames", 50).splitlines()[-1]
    assert last_line.startswith("1 codes, focused")
    assert float(last_line.split()[-2]) == pytest.approx((500 - 445) / 32, abs=0.7)
