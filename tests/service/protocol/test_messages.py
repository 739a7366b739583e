from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

from pdaf_hw.framing import MAX_LINE_BYTES, encode_line
from pdaf_service.protocol import messages
from pdaf_service.protocol.requests import USAGE

PAGE = (Path(__file__).parents[3] / "docs/protocol.md").read_text()
WIRE_KEYS = {
    messages.Identity: "product protocol version controller module codes unit profile actor",
    messages.Status: "state fault cycle mode sensitivity lens dioptres moving frame shift "
    "confidence window limits source",
    messages.Counters: "uptime_s frames dropped corrupt faults retries lens_crc requests repeats "
    "host_crc unsent unsaved loop_us",
    messages.Settings: "speed range pause transition_s hold_s priority track window_count "
    "exposure_ms gain rotation standby preset",
    messages.WindowEntry: "window_count index window weight",
    messages.Tracking: "subject lost_count window subject_count",
    messages.Subject: "subject_count index label score box distance_m selected",
    messages.Sharpness: "sharpness frame moving",
    messages.MediaCounters: "video video_frames video_dropped stills",
    messages.Preview: "frame width height grey shift confidence",
}


@pytest.mark.parametrize("report", WIRE_KEYS)
def test_wire_keys_are_pinned_and_documented(report):
    assert [field.name for field in fields(report)] == WIRE_KEYS[report].split()
    assert [key for key in WIRE_KEYS[report].split() if f"`{key}`" not in PAGE] == []


def test_command_names_in_recordings_are_pinned():
    assert {command.__name__ for command in get_args(messages.Command)} == {
        *("SetMode", "SetSensitivity", "SetParameter", "Trigger", "Cancel", "SetWindow"),
        *("SetWindows", "SetLimits", "MoveToCode", "MoveToDioptres", "RecallPreset"),
        "InitialiseLens",
    }


def test_every_request_is_documented():
    assert [verb for verb in USAGE if f"`{verb.upper()}" not in PAGE] == []


@pytest.mark.parametrize(
    "report",
    [
        messages.Status(),
        messages.Status(
            *("scanning", "camera", 65535, "continuous", "normal", 65535, -9999.0, True),
            *(2**32 - 1, -99999.0, 1.0, (0.125,) * 4, (-1000.0, -1000.0), "contrast"),
        ),
        messages.Counters(*[10**8 - 1] * 12, loop_us=(999_999,) * 3),
        messages.Identity(
            *("pdaf", 1, "10.10.10", "libcamera-normal", "m" * 32, (65535, 65535), "u" * 32),
            *("f" * 12, "f" * 12),
        ),
        messages.Settings(
            *("normal", "normal", "immediate", 10.0, 10.0, "largest", True, 10, 1000.0, 256.0),
            *(270, True, 127),
        ),
    ],
)
def test_the_longest_reports_fit_a_line_and_parse_back(report):
    assert len(encode_line(65535, f"OK {report.to_text()}")) <= MAX_LINE_BYTES
    assert type(report).from_text(report.to_text() + " future=1") == report
