"""A focus sweep on disk: `sweep.toml`, and subdirectories with one image for each lens code."""

from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt, PositiveInt, model_validator

from pdaf_hw.devices import Camera, Frame, Lens, PhaseGrid, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.layout import Layout, Size
from pdaf_hw.module import Crop, Module, list_built_in_modules, load_module
from pdaf_hw.storage.atomic_write import attach_path_to_errors, make_empty_directory
from pdaf_hw.storage.image_io import (
    IMAGE_SUFFIXES,
    convert_to_grey,
    read_digital_numbers,
    read_image,
)
from pdaf_hw.storage.schema import Document, load_toml, save_toml, validate_document
from pdaf_hw.window import FULL_FRAME, Window

MANIFEST = "sweep.toml"
UNNAMED_MODULE = "sweep"
"""The module name of a sweep whose manifest gives none."""
MAX_POSITIONS = 10_000
GRID_PHASE_ZERO = 32768
"""Added to the signed grid phase to store it as uint16."""
FRAME_NS = 33_333_333
MIN_IMAGE_SIDE = 8
OPTICS_KEYS = {"crop", "infinity_code", "macro_code", "macro_dioptres", "grid_min_confidence"}
"""The keys of a module that older manifests lack."""


class SweepManifest(Document):
    format: Literal[1]
    black_level: NonNegativeInt
    white_level: PositiveInt
    lens_range: tuple[int, int]
    image_rect: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    in_focus: float | None = None
    layout: Layout | None = None
    module: str | None = None
    sensor: Size | None = None
    """Replaces `layout` for a module without PD pixels."""
    # The remaining keys are those of `Module`.
    grid: Size | None = None
    grid_min_confidence: float | None = None
    dcc: float | None = None
    crop: Crop | None = None
    infinity_code: float | None = None
    macro_code: float | None = None
    macro_dioptres: float | None = None

    @model_validator(mode="after")
    def _require_sensor(self) -> Self:
        if not (self.layout or self.sensor):
            raise ValueError("the [layout] table is missing")
        return self

    @classmethod
    def from_module(cls, module: Module, in_focus: float | None = None) -> Self:
        """Return the manifest for a full-frame sweep of `module`."""
        keys = {"black_level", "white_level", "lens_range", "layout", "dcc", "grid", *OPTICS_KEYS}
        return cls(
            format=1,
            module=module.name,
            sensor=None if module.layout else module.sensor,
            in_focus=in_focus,
            **module.model_dump(include=keys - (set() if module.grid else {"grid_min_confidence"})),
        )

    def to_module(self, source: object) -> Module:
        """Return the module that was swept. An `InputError` names `source`."""
        table = self.model_dump(exclude={"image_rect", "in_focus", "module"}, exclude_none=True)
        table["sensor"] = self.layout.sensor if self.layout else self.sensor
        table |= {"name": self.module or UNNAMED_MODULE, "frame_delay": 0}
        return validate_document(Module, self._get_built_in_optics(table["sensor"]) | table, source)

    def _get_built_in_optics(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return the `OPTICS_KEYS` of the built-in module that this manifest names, if any."""
        if self.module in list_built_in_modules() and self.macro_dioptres is None:
            with suppress(InputError):
                module = load_module(self.module).select_mode(size)
                if module.lens_range == self.lens_range:
                    return module.model_dump(include=OPTICS_KEYS)
        return {}


def split_planes(left: Pixels, right: Pixels, pairs: int) -> Pixels:
    """Return assembled images as [left or right, pair, row, column]."""
    sides = np.stack([left, right]).reshape(2, left.shape[0], -1, pairs)
    return np.ascontiguousarray(sides.transpose(0, 3, 1, 2))


def assemble_planes(planes: Pixels) -> Pixels:
    """Return the assembled images as [left or right, row, column]."""
    return planes.transpose(0, 2, 3, 1).reshape(2, planes.shape[2], -1)


def _list_images_by_code(directory: Path) -> dict[int, Path]:
    images: dict[int, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() in IMAGE_SUFFIXES and path.stem.removeprefix("-").isdecimal():
            first = images.setdefault(int(path.stem), path)
            if first != path:
                raise InputError(f"{first} and {path.name} are the same lens code", "remove one")
    if len(images) > MAX_POSITIONS:
        raise InputError(f"{directory} is over the limit of {MAX_POSITIONS} lens positions")
    return images


class Sweep:
    """A sweep directory. Images are loaded on demand. Raises `InputError` if it is malformed."""

    def __init__(self, directory: Path):
        entries = {path.name.lower(): path for path in directory.iterdir()}
        if MANIFEST not in entries:
            raise InputError(f"{directory} is not a sweep: it has no {MANIFEST}")
        self.directory = directory
        self.manifest = load_toml(entries[MANIFEST], SweepManifest)
        self.module = self.manifest.to_module(entries[MANIFEST])
        names = ["left", "right"] if self.module.layout else []
        names += ["phase", "confidence"] if self.module.grid else []
        files = {
            name: _list_images_by_code(entries[name]) if name in entries else {}
            for name in [*names, "image"]
        }
        if names and not files["image"]:
            del files["image"]
        self._files = files
        self.codes = sorted(set().union(*files.values()))
        if len(self.codes) < 2:
            raise InputError(f"{directory / next(iter(files))} needs images named by lens code")
        for name, images in files.items():
            if missing := sorted(set(self.codes) - set(images)):
                raise InputError(f"{directory / name} has no image for lens code {missing[0]}")
        low, high = self.module.lens_range
        if self.codes[0] < low or self.codes[-1] > high:
            raise InputError(f"{directory} has images outside its lens_range, {low} to {high}")
        self.load_image = lru_cache(maxsize=48)(self._load_image)
        """`load_image(subdirectory_name, code)` returns that image as uint16."""

    @property
    def has_images(self) -> bool:
        return "image" in self._files

    def get_frame(self, code: float, sequence: int = 0) -> "SweepFrame":
        """Return the frame recorded nearest to `code`."""
        nearest_code = min(self.codes, key=lambda recorded: abs(recorded - code))
        return SweepFrame(self, nearest_code, sequence)

    def _load_image(self, name: str, code: int) -> Pixels:
        path = self._files[name][code]
        if name == "image":
            gain, offset = self._image_scale
            pixels = np.nan_to_num(convert_to_grey(read_image(path)) * np.float32(gain) + offset)
            return np.asarray(np.rint(pixels.clip(0, self.module.white_level)), np.uint16)
        if layout := self.module.layout:
            pixels, size = (
                read_digital_numbers(path, self.module.white_level),
                layout.assembled_size,
            )
        else:
            assert self.module.grid
            pixels, size = convert_to_grey(read_image(path)), self.module.grid
        if pixels.shape[::-1] != size:
            raise InputError(
                f"{path} is {pixels.shape[1]}x{pixels.shape[0]}, "
                f"but {MANIFEST} describes {size[0]}x{size[1]}"
            )
        return (np.rint(pixels) if pixels.dtype.kind == "f" else pixels).astype(np.uint16)

    @cached_property
    def _image_scale(self) -> tuple[float, int]:
        """The gain and offset that convert `image/` to the sensor's digital numbers.

        Those files may be 8-bit, float, or scaled to 16 bits, with or without the black level.
        """
        black, white = self.module.black_level, self.module.white_level
        codes = self.codes[0], self.codes[len(self.codes) // 2], self.codes[-1]
        images = [read_image(self._files["image"][code]) for code in codes]
        peak = max(float(np.nan_to_num(image, posinf=0).max()) for image in images)
        if images[0].dtype == np.uint8 and white > 255:
            full_scale = 255.0
        elif images[0].dtype.kind == "f" and peak <= 2:
            full_scale = max(peak, 1.0)
        elif peak > 2 * white:
            full_scale = 2.0 ** int(peak).bit_length() - 1
        elif np.percentile(images[1], 5) < 0.75 * black and black > 0:
            return 1.0, black
        else:
            return 1.0, 0
        return (white - black) / full_scale, black


class SweepFrame(Frame):
    def __init__(self, sweep: Sweep, code: int, sequence: int):
        self._sweep = sweep
        self.code = code
        self.sequence = sequence
        self.timestamp_ns = sequence * FRAME_NS
        self.image_coverage = FULL_FRAME
        if rect := sweep.manifest.image_rect:
            sensor = sweep.module.sensor
            x, y = (min(rect[axis] / sensor[axis], 0.999) for axis in (0, 1))
            width, height = rect[2] / sensor[0], rect[3] / sensor[1]
            self.image_coverage = Window(x, y, min(width, 1 - x), min(height, 1 - y))

    def read_planes(self, window: Window) -> Pixels | None:
        layout = self._sweep.module.layout
        if layout is None:
            return None
        rows, tiles = layout.get_tile_slices(window)
        columns = slice(tiles.start * layout.pairs, tiles.stop * layout.pairs)
        left, right = (self._sweep.load_image(side, self.code) for side in ("left", "right"))
        return split_planes(left[rows, columns], right[rows, columns], layout.pairs)

    def read_grid(self) -> PhaseGrid | None:
        if self._sweep.module.grid is None:
            return None
        phase, confidence = (
            self._sweep.load_image(name, self.code).astype(np.float32)
            for name in ("phase", "confidence")
        )
        return PhaseGrid(phase - np.float32(GRID_PHASE_ZERO), confidence)

    def read_image(self, window: Window) -> Pixels | None:
        if not self._sweep.has_images:
            return None
        pixels = self._sweep.load_image("image", self.code)
        sensor = self._sweep.module.sensor
        x, y, width, height = self._sweep.manifest.image_rect or (0, 0, *sensor)
        columns = np.array([window.x, window.x + window.width]) * sensor[0]
        rows = np.array([window.y, window.y + window.height]) * sensor[1]
        left, right = np.rint(np.clip((columns - x) / width, 0, 1) * pixels.shape[1]).astype(int)
        top, bottom = np.rint(np.clip((rows - y) / height, 0, 1) * pixels.shape[0]).astype(int)
        cropped = pixels[top:bottom, left:right]
        return cropped if min(cropped.shape) >= MIN_IMAGE_SIDE else None


class ReplayLens(Lens):
    name = "replay"

    def __init__(self, code_range: tuple[int, int], position: int):
        self.code_range = code_range
        self.move(position)

    def _drive(self, code: int) -> None:
        """`ReplayCamera` reads `position` directly."""

    def close(self) -> None:
        """There is nothing to release."""


class ReplayCamera(Camera):
    """Serves the sweep's frame nearest to the position of its `lens`, with no frame delay."""

    def __init__(self, sweep: Sweep, start_code: int):
        self.module = sweep.module
        self.lens = ReplayLens(sweep.module.lens_range, start_code)
        self._sweep = sweep
        self._sequence = -1

    def get_time_ns(self) -> int:
        return max(self._sequence, 0) * FRAME_NS

    def capture(self, timeout_s: float = 1.0) -> Frame:
        self._sequence += 1
        return self._sweep.get_frame(self.lens.position, self._sequence)

    def close(self) -> None:
        """There is nothing to release."""


class SweepWriter:
    """Writes a sweep to a new directory, which is not a valid sweep until `write_manifest`."""

    def __init__(self, directory: Path, manifest: SweepManifest):
        make_empty_directory(directory)
        self.directory = directory
        self.manifest = manifest

    def add_images(self, code: int, **images: Pixels) -> None:
        """Store the images of one lens code. Each keyword names a subdirectory."""
        for name, pixels in images.items():
            path = self.directory / name / f"{code:04d}.png"
            path.parent.mkdir(exist_ok=True)
            image = Image.fromarray(np.ascontiguousarray(pixels, np.uint16))
            with attach_path_to_errors(path):
                image.save(path, compress_level=1)

    def add_frame(self, code: int, frame: Frame, image_window: Window = FULL_FRAME) -> None:
        """Store all of `frame`'s data. `image_window` must match the manifest's `image_rect`."""
        if (planes := frame.read_planes(FULL_FRAME)) is not None:
            left, right = assemble_planes(planes)
            self.add_images(code, left=left, right=right)
        if (grid := frame.read_grid()) is not None:
            phase = np.rint(grid.phase + GRID_PHASE_ZERO).astype(np.uint16)
            self.add_images(code, phase=phase, confidence=grid.confidence.astype(np.uint16))
        if (image := frame.read_image(image_window)) is not None:
            self.add_images(code, image=image)

    def write_manifest(self) -> None:
        save_toml(self.directory / MANIFEST, self.manifest.model_dump(exclude_defaults=True))
