"""The rows of the benchmark. Both sides get the same simulated frames and the same area."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import cv2
import numpy as np

from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module, load_module
from pdaf_hw.sensor.embedded_data import decode_grid, encode_grid
from pdaf_hw.sensor.raw_buffer import (
    Bytes,
    RawFormat,
    RawFrame,
    get_image_lattice,
    get_pd_lattices,
)
from pdaf_hw.serial_lens import encode_move_request
from pdaf_hw.sim.devices.frame import SimFrame
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scenarios import LEAD_IN_S, make_scenario
from pdaf_hw.storage.sweep import assemble_planes
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME, WeightedWindow, Window
from pdaf_models import measure_phase
from pdaf_models.observation import PHASE_AND_CONTRAST, MeasurementFlags
from pdaf_service.analysis.benchmark.peer import PeerPipeline, correlate_planes
from pdaf_service.analysis.benchmark.timing import LatencyComparison, Workload, compare_latency
from pdaf_service.autofocus.engine import AutofocusEngine
from pdaf_service.controller import Controller, FocusMode, make_controller

STILL_FRAME_COUNT = 4
FRAME_INTERVAL_NS = 1_000_000_000 // 30
LEAD_IN_FRAME_COUNT = 20
"""The frames of a moving scene in which focus is acquired. They are not timed."""
MOVING_FRAME_COUNT = 12
TRACKED_WINDOW = Window(0.35, 0.35, 0.3, 0.3)
TEN_WINDOWS = tuple(
    Window(0.1 + 0.16 * column, 0.3 + 0.2 * row, 0.16, 0.2)
    for row in range(2)
    for column in range(5)
)


@dataclass(frozen=True)
class StoredFrame:
    """What a driver delivers: a raw buffer, its times, and the embedded line of a grid sensor."""

    raw: Bytes
    grid_line: bytes | None
    sequence: int
    timestamp_ns: int
    exposure_ns: int | None
    readout_ns: int | None


def _store_frame(frame: SimFrame, region: Window) -> StoredFrame:
    """Render into a new raw buffer the pixels of `region` that focusing reads."""
    module, raw_format = frame.module, frame.format
    raw = np.zeros((raw_format.height, raw_format.stride), np.uint8)
    raw_format.write(raw, get_image_lattice(module, region), frame.read_image(region))
    if module.layout and (planes := frame.read_planes(region)) is not None:
        lattices = get_pd_lattices(module.layout, region)
        for lattice, plane in zip(lattices, planes.reshape(-1, *planes.shape[2:]), strict=True):
            raw_format.write(raw, lattice, plane)
    grid = frame.read_grid()
    times = frame.timestamp_ns, frame.exposure_ns, frame.readout_ns
    return StoredFrame(raw, encode_grid(grid) if grid else None, frame.sequence, *times)


@lru_cache(maxsize=1)
def _render_still_frames(module_name: str) -> tuple[Module, RawFormat, list[StoredFrame]]:
    """Return frames of one scene at lens positions across the whole range."""
    module, frames = load_module(module_name), []
    with SimRig(module) as rig:
        for code in np.linspace(*Profile.nominal(module).focus_range, STILL_FRAME_COUNT):
            rig.lens.move(round(code))
            settled = [rig.camera.capture() for _ in range(module.frame_delay + 1)][-1]
            frames.append(_store_frame(settled, FULL_FRAME))
        return module, rig.camera.format, frames


def _make_phase_row() -> tuple[Workload, Workload]:
    module, raw_format, frames = _render_still_frames("chan2019")
    planes = [RawFrame(frame.raw, raw_format, module).read_planes(FULL_FRAME) for frame in frames]
    pairs = [tuple(assemble_planes(stack)) for stack in planes if stack is not None]
    # OpenCV gets its sub-images already split and converted; we start from the pair.
    sub_images = [
        [side[:, first::2].astype(np.float32) for side in pair for first in (0, 1)]
        for pair in pairs
    ]
    return (
        Workload(lambda index: measure_phase(*pairs[index % STILL_FRAME_COUNT])),
        Workload(lambda index: correlate_planes(sub_images[index % STILL_FRAME_COUNT])),
    )


def _make_triggered_row(
    module_name: str, windows: Sequence[Window], measures_contrast: bool = False
) -> tuple[Workload, Workload]:
    """The first frames of cycles, in which the actor runs and the lens moves every time."""
    module, raw_format, frames = _render_still_frames(module_name)
    engine = AutofocusEngine(module, lens_code=module.lens_range[0])
    engine.set_windows([WeightedWindow(window) for window in windows])
    # Early in a cycle the actor seldom requests contrast on this scene, so that is timed apart.
    measurements = PHASE_AND_CONTRAST if measures_contrast else MeasurementFlags.PHASE
    engine.controller.policy.initial_measurements = measurements
    if measures_contrast:
        engine.extra_measurements = measurements
    # Several windows are all measured only in a cycle's first frame, so each frame starts one.
    cycle_length = 2 if len(windows) == 1 else 1
    peer = PeerPipeline(module, windows, measures_contrast)

    def process_ours(index: int) -> None:
        if index % cycle_length == 0:
            engine.trigger()
        stored = frames[index % STILL_FRAME_COUNT]
        grid = stored.grid_line and decode_grid(stored.grid_line)
        frame = RawFrame(
            stored.raw, raw_format, module, index, index * FRAME_INTERVAL_NS, grid=grid or None
        )
        encode_move_request(1, engine.process(frame).lens_code)

    def process_peer(index: int) -> None:
        stored = frames[index % STILL_FRAME_COUNT]
        if stored.grid_line:
            peer.process_grid(stored.raw, stored.grid_line)
        else:
            peer.process_pixels(stored.raw)

    return Workload(process_ours), Workload(process_peer)


class _ContinuousRow:
    """Continuous mode on a moving subject: a closed loop is recorded once, then replayed."""

    def __init__(self, scenario: str, is_tracking: bool):
        self._module, self._is_tracking = load_module("chan2019"), is_tracking
        self._window = TRACKED_WINDOW if is_tracking else DEFAULT_WINDOW
        self._peer = PeerPipeline(self._module, [self._window], measures_contrast=True)
        self._frames: list[StoredFrame] = []
        with SimRig(self._module, make_scenario(scenario, self._module)) as rig:
            self._format, self._start_code = rig.camera.format, rig.lens.position
            # Skip most of the scenario's still start, so that every timed frame shows motion.
            still_ns = LEAD_IN_FRAME_COUNT // 2 * FRAME_INTERVAL_NS
            rig.camera.scene_start_ns -= round(LEAD_IN_S * 1e9) - still_ns
            profile = Profile.nominal(self._module)
            self._controller = make_controller("actor", profile, self._start_code)
            self._reset_engine()
            for index in range(LEAD_IN_FRAME_COUNT + MOVING_FRAME_COUNT):
                region = FULL_FRAME if is_tracking else self._window
                self._frames.append(_store_frame(rig.camera.capture(), region))
                rig.lens.move(self._process_frame(index))

    def get_workloads(self) -> tuple[Workload, Workload]:
        return (
            Workload(lambda index: self._process_frame(self._locate(index)), self._prepare_ours),
            Workload(self._process_peer, self._prepare_peer),
        )

    @staticmethod
    def _locate(index: int) -> int:
        return LEAD_IN_FRAME_COUNT + index % MOVING_FRAME_COUNT

    def _reset_engine(self) -> None:
        policy, profile = self._controller.policy, self._controller.profile
        controller = Controller(policy, profile, self._start_code)
        self._engine = engine = AutofocusEngine(self._module, controller=controller)
        engine.extra_measurements = PHASE_AND_CONTRAST  # as the peer does in every frame
        engine.set_windows([WeightedWindow(self._window)])
        engine.selector.set_tracking(self._is_tracking)
        engine.set_mode(FocusMode.CONTINUOUS)

    def _process_frame(self, frame_index: int) -> int:
        stored = self._frames[frame_index]
        frame = RawFrame(
            stored.raw,
            self._format,
            self._module,
            stored.sequence,
            stored.timestamp_ns,
            exposure_ns=stored.exposure_ns,
            readout_ns=stored.readout_ns,
        )
        lens_code = self._engine.process(frame).lens_code
        encode_move_request(1, lens_code)
        return lens_code

    def _prepare_ours(self, index: int) -> None:
        if index % MOVING_FRAME_COUNT == 0:
            self._reset_engine()
            for frame_index in range(LEAD_IN_FRAME_COUNT):
                self._process_frame(frame_index)

    def _prepare_peer(self, index: int) -> None:
        if index % MOVING_FRAME_COUNT == 0:
            self._peer.set_windows([self._window])

    def _process_peer(self, index: int) -> None:
        raw = self._frames[self._locate(index)].raw
        if self._is_tracking:
            self._peer.track_window(raw)
        self._peer.process_pixels(raw)


ROWS: dict[str, Callable[[], tuple[Workload, Workload]]] = {
    "measure_phase": _make_phase_row,
    "raw_to_lens": partial(_make_triggered_row, "chan2019", [FULL_FRAME]),
    "raw_to_lens_in_window": partial(_make_triggered_row, "chan2019", [DEFAULT_WINDOW]),
    "with_contrast": partial(_make_triggered_row, "chan2019", [FULL_FRAME], True),
    "with_contrast_in_window": partial(_make_triggered_row, "chan2019", [DEFAULT_WINDOW], True),
    "ten_windows": partial(_make_triggered_row, "chan2019", TEN_WINDOWS),
    "continuous": lambda: _ContinuousRow("hand-held", is_tracking=False).get_workloads(),
    "tracked_window": lambda: _ContinuousRow("crossing", is_tracking=True).get_workloads(),
    "grid": partial(_make_triggered_row, "imx708", [DEFAULT_WINDOW]),
    "grid_with_contrast": partial(_make_triggered_row, "imx708", [DEFAULT_WINDOW], True),
    "dual_pixel": partial(_make_triggered_row, "dual-pixel", [DEFAULT_WINDOW]),
}


def compare_rows(names: Sequence[str], frame_count: int) -> Iterator[LatencyComparison]:
    """Time the rows `names`, or all if it is empty. Raises `InputError` for an unknown name."""
    if unknown := [name for name in names if name not in ROWS]:
        raise InputError(f"there is no row '{unknown[0]}'", f"use one of {', '.join(ROWS)}")
    cv2.setNumThreads(1)
    return (compare_latency(name, *ROWS[name](), frame_count) for name in names or ROWS)
