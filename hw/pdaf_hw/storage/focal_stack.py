"""A plain directory of images of one scene at different focus positions, with no PD data."""

import math
import re
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path

import numpy as np

from pdaf_hw.devices import Camera, Frame, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.layout import MAX_SENSOR_SIDE
from pdaf_hw.module import Module
from pdaf_hw.storage.image_io import IMAGE_SUFFIXES, convert_to_grey, read_image
from pdaf_hw.storage.sweep import FRAME_NS, MANIFEST, MAX_POSITIONS, ReplayLens
from pdaf_hw.window import Window

MIN_IMAGE_COUNT = 3
MIN_SIDE_PX = 32
MAX_CODE = 0xFFFF
WHITE_LEVEL = 0xFFFF
DISPLAY_GAMMA = 2.2
MIN_STEP_COUNT = 600


class FocalStack:
    """If every file name is a number, those are the lens codes. Otherwise the images are codes
    0, 1, 2... in the natural order of their names.

    A focus search needs more positions than a coarse stack has. So the lens moves in steps,
    `steps_per_code` to a code, and sees a blend of the two nearest images.

    Raises `InputError` if `directory` has too few images or, on reading, if their sizes differ.
    """

    def __init__(self, directory: Path):
        paths = [
            path
            for path in directory.iterdir()
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        ]
        numbered_paths = [path for path in paths if re.search(r"\d", path.stem)]
        if len(numbered_paths) >= MIN_IMAGE_COUNT:  # the others are such as all_in_focus.png
            paths = numbered_paths
        if not MIN_IMAGE_COUNT <= len(paths) <= MAX_POSITIONS:
            raise InputError(
                f"{directory} is not a sweep or a focal stack: it has no {MANIFEST}, and "
                f"{len(paths)} images instead of {MIN_IMAGE_COUNT} to {MAX_POSITIONS}"
            )
        self.paths = _assign_codes(sorted(paths, key=_get_natural_key))
        self._codes = sorted(self.paths)
        low, high = self._codes[0], self._codes[-1]
        self.steps_per_code = math.ceil(MIN_STEP_COUNT / (high - low))
        self._first_path = self.paths[low]
        height, width = read_image(self._first_path).shape[:2]
        if not MIN_SIDE_PX <= min(width, height) <= max(width, height) <= MAX_SENSOR_SIDE:
            raise InputError(
                f"{self._first_path} is {width}x{height}, "
                f"but each side must be {MIN_SIDE_PX} to {MAX_SENSOR_SIDE} pixels"
            )
        self.module = Module(
            name="focal-stack",
            sensor=(width, height),
            black_level=0,
            white_level=WHITE_LEVEL,
            lens_range=(0, self.to_step(high)),
            frame_delay=0,
        )
        self._get_pixels = lru_cache(maxsize=32)(self._read_pixels)

    def to_step(self, code: int) -> int:
        """Return the lens position of `code`. Raises `InputError` if it is outside the stack."""
        low, high = self._codes[0], self._codes[-1]
        if not low <= code <= high:
            raise InputError(f"lens code {code} is outside the range {low} to {high}")
        return (code - low) * self.steps_per_code

    def to_code(self, step: int) -> int:
        return self._codes[0] + round(step / self.steps_per_code)

    def get_path(self, code: int) -> Path:
        """Return the image nearest to `code`."""
        return self.paths[min(self.paths, key=lambda other: abs(other - code))]

    def read_window(self, step: int, window: Window) -> Pixels:
        """Return `window` at the lens position `step`, interpolated between two images."""
        code = self._codes[0] + step / self.steps_per_code
        index = max(bisect_left(self._codes, code), 1)
        below, above = self._codes[index - 1 : index + 1]
        first, second = (self._get_pixels(self.paths[end], window) for end in (below, above))
        weight = np.float32((code - below) / (above - below))
        return np.asarray(np.rint((1 - weight) * first + weight * second), np.uint16)

    def _read_pixels(self, path: Path, window: Window) -> Pixels:
        """Return linear grey values. An 8-bit image is taken to be gamma-encoded."""
        samples = read_image(path)
        width, height = self.module.sensor
        if samples.shape[:2] != (height, width):
            raise InputError(
                f"{path} is {samples.shape[1]}x{samples.shape[0]}, "
                f"but {self._first_path.name} is {width}x{height}"
            )
        region = samples[window.get_cell_slices(width, height, MIN_SIDE_PX)]
        grey = np.nan_to_num(convert_to_grey(region).astype(np.float32))
        if samples.dtype == np.uint8:
            grey = WHITE_LEVEL * (grey / 255) ** DISPLAY_GAMMA
        elif samples.dtype != np.uint16:  # no fixed range, and contrast is independent of scale
            grey *= (WHITE_LEVEL / 2) / max(float(grey.max()), 1e-30)
        return np.asarray(np.clip(np.rint(grey), 0, WHITE_LEVEL), np.uint16)


class FocalStackFrame(Frame):
    def __init__(self, stack: FocalStack, step: int, sequence: int):
        self._stack, self._step = stack, step
        self.sequence, self.timestamp_ns = sequence, sequence * FRAME_NS

    def read_image(self, window: Window) -> Pixels:
        return self._stack.read_window(self._step, window)


class FocalStackCamera(Camera):
    """Serves the image at the position of its `lens`, which is in steps, with no frame delay."""

    def __init__(self, stack: FocalStack, start_code: int):
        self.module = stack.module
        self.lens = ReplayLens(stack.module.lens_range, stack.to_step(start_code))
        self._stack = stack
        self._sequence = -1

    def get_time_ns(self) -> int:
        return max(self._sequence, 0) * FRAME_NS

    def capture(self, timeout_s: float = 1.0) -> Frame:
        self._sequence += 1
        return FocalStackFrame(self._stack, self.lens.position, self._sequence)

    def close(self) -> None:
        """There is nothing to release."""


def _get_natural_key(path: Path) -> list[str | float]:
    """Return a sort key in which 9 precedes 10, and 0.25 precedes 0.5."""
    parts = re.split(r"((?:(?<![^_ =])-)?\d+(?:\.\d+)?)", path.stem.lower())
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _assign_codes(paths: list[Path]) -> dict[int, Path]:
    by_stem: dict[object, Path] = {}
    for path in paths:
        duplicate = by_stem.setdefault(tuple(_get_natural_key(path)), path)
        if duplicate != path:
            raise InputError(f"{duplicate} and {path.name} are the same position", "remove one")
    if all(re.fullmatch(r"-?\d+", path.stem) and abs(int(path.stem)) <= MAX_CODE for path in paths):
        return {int(path.stem): path for path in paths}
    return dict(enumerate(paths))
