"""A module's profile: what calibration measured, stored as versioned JSON."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pdaf_hw.errors import InputError
from pdaf_hw.layout import Layout, Point, Size
from pdaf_hw.module import Crop, Module, format_size
from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_hw.storage.schema import Document, load_json
from pdaf_hw.storage.sweep import UNNAMED_MODULE
from pdaf_hw.window import Window
from pdaf_models.phase.grid_kernels import compute_area_mean

MAX_FRAME_DELAY = 8
MAX_LENS_LATENCY_MS = 250.0
TYPICAL_SHIFT_OVER_TRAVEL = 0.0066
"""As a fraction of the image width. Gives the nominal DCC of a module that states none."""


def _require_rectangular(rows: tuple[tuple[float, ...], ...]) -> tuple[tuple[float, ...], ...]:
    if not rows or not rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("a map must have one or more rows, all of one non-zero length")
    return rows


FieldMap = Annotated[tuple[tuple[float, ...], ...], AfterValidator(_require_rectangular)]
"""Values at the centres of equal cells that cover the whole image, as [row][column]."""
ProfileFields = dict[str, Any]
"""New values for some fields of a profile."""


class Profile(Document):
    format: Literal[1] = 1
    module: str
    serial_number: str | None = None
    station: str | None = None
    date: str | None = None
    """When the module was calibrated, in ISO 8601."""
    simulated: bool | None = None
    """None if the source of the measurements is unknown."""
    steps: tuple[str, ...] = ()
    """The live calibration steps whose results this profile holds."""
    sensor: Size | None = None
    layout: Layout | None = None
    grid: Size | None = None
    crop: Crop | None = None
    lens_range: tuple[int, int]
    infinity_code: float
    macro_code: float
    macro_dioptres: PositiveFloat
    dcc: FieldMap
    """Lens codes to move for each unit of shift: move = dcc * (shift - phase_offset)."""
    dcc_measured: bool = True
    """False for a nominal DCC, whose magnitude and sign are then not relied on."""
    phase_offset: FieldMap = ((0.0,),)
    """The shift that is measured at best focus."""
    left_gain: FieldMap | None = None
    right_gain: FieldMap | None = None
    """Factors for the PD pixels, applied after the black level is subtracted."""
    dead_left: tuple[Point, ...] = ()
    dead_right: tuple[Point, ...] = ()
    """Column and row, in the assembled images."""
    frame_delay: Annotated[int, Field(ge=0, le=MAX_FRAME_DELAY)] = 2
    """For frames without times: a move sent after frame n first shows in n + 1 + frame_delay."""
    lens_latency_ms: Annotated[float, Field(ge=0, le=MAX_LENS_LATENCY_MS)] = 0.0
    """For frames with times: the delay from sending a move until the lens starts to move."""
    settle_ms: NonNegativeFloat = 15.0
    """From the start of a move until the lens is within 4% of its length."""
    hysteresis_codes: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.lens_range[0] >= self.lens_range[1]:
            raise ValueError(f"lens_range must be [lowest, highest], got {list(self.lens_range)}")
        if self.infinity_code == self.macro_code:
            raise ValueError(f"infinity_code and macro_code must differ, got {self.macro_code:g}")
        if len(set(np.sign(self.dcc).flat)) > 1 or not np.all(self.dcc):
            raise ValueError("dcc must have one sign throughout, and no zero")
        if (self.left_gain is None) != (self.right_gain is None):
            raise ValueError("left_gain and right_gain must both be given, or neither")
        if min(np.min(gain or 1) for gain in (self.left_gain, self.right_gain)) <= 0:
            raise ValueError("left_gain and right_gain must be above 0")
        if self.focus_range[0] >= self.focus_range[1]:
            raise ValueError(
                f"infinity_code={self.infinity_code:g} to macro_code={self.macro_code:g} must "
                f"cover part of lens_range={list(self.lens_range)}"
            )
        return self

    @classmethod
    def nominal(cls, module: Module) -> Self:
        """Return the profile of an uncalibrated instance of `module`, from its description."""
        low, high = module.lens_range
        columns = module.layout.assembled_size[0] if module.layout else module.sensor[0]
        return cls(
            module=module.name,
            sensor=module.sensor,
            layout=module.layout,
            grid=module.grid,
            crop=module.crop,
            lens_range=module.lens_range,
            infinity_code=low if module.infinity_code is None else module.infinity_code,
            macro_code=high if module.macro_code is None else module.macro_code,
            macro_dioptres=module.macro_dioptres,
            dcc=((module.dcc or (low - high) / (TYPICAL_SHIFT_OVER_TRAVEL * columns),),),
            dcc_measured=False,
            frame_delay=module.frame_delay,
        )

    @classmethod
    def load(cls, path: Path | None, module: Module) -> Self:
        """Return the profile at `path` as `match_module` does, or the nominal one for None."""
        if path is None:
            return cls.nominal(module)
        return load_json(path, cls).match_module(module, path)

    def match_module(self, module: Module, source: object = "the profile") -> Self:
        """Return this profile for use with `module`.

        A profile from a sweep that gave no lens map takes the module's. Raises `InputError`, which
        names `source`, if the profile is for another module, sensor mode or lens range.
        """
        if mismatch := self._describe_mismatch(module):
            raise InputError(f"{source} is for {mismatch}", "calibrate this module in this mode")
        lens_map = self.infinity_code, self.macro_code, self.macro_dioptres
        default_lens_map = *self.lens_range, Module.model_fields["macro_dioptres"].default
        if lens_map != default_lens_map or "infinity" in self.steps:
            return self
        keys = {"infinity_code", "macro_code", "macro_dioptres"}
        return self.model_copy(update=self.nominal(module).model_dump(include=keys))

    def _describe_mismatch(self, module: Module) -> str | None:
        names = {self.module.lower(), module.name.lower()}
        if (self.layout, self.grid) != (module.layout, module.grid):
            return f"another PD layout, that of '{self.module}'"
        if len(names) > 1 and UNNAMED_MODULE not in names:
            return f"the module '{self.module}', not '{module.name}'"
        if self.lens_range != module.lens_range:
            return f"the lens range {list(self.lens_range)}, not {list(module.lens_range)}"
        if self.crop and module.crop:  # modes that differ only in binning share a profile
            if self.crop != module.crop:
                return f"a mode with another crop, {list(self.crop)}, not {list(module.crop)}"
        elif self.sensor and self.sensor != module.sensor:
            return f"the mode {format_size(self.sensor)}, not {format_size(module.sensor)}"
        return None

    def save(self, path: Path) -> None:
        """Replace `path` atomically."""
        write_atomically(path, self.model_dump_json(exclude_none=True).encode() + b"\n")

    def adapt_for_replay(self) -> Self:
        """Return this profile without the delays, ringing and hysteresis that a sweep lacks."""
        return self.model_copy(
            update={
                "frame_delay": 0,
                "lens_latency_ms": 0.0,
                "settle_ms": 0.0,
                "hysteresis_codes": 0.0,
            }
        )

    @property
    def travel_codes(self) -> float:
        """The distance from infinity to macro."""
        return abs(self.macro_code - self.infinity_code)

    @property
    def codes_per_dioptre(self) -> float:
        return (self.macro_code - self.infinity_code) / self.macro_dioptres

    def get_code_at(self, dioptres: float) -> float:
        return self.infinity_code + dioptres * self.codes_per_dioptre

    def get_dioptres_at(self, code: float) -> float:
        return (code - self.infinity_code) / self.codes_per_dioptre

    @property
    def focus_range(self) -> tuple[int, int]:
        """The codes to search: infinity to macro, plus a margin for drift."""
        low, high = sorted((self.infinity_code, self.macro_code))
        margin = (high - low) / 18
        return (
            max(self.lens_range[0], round(low - margin)),
            min(self.lens_range[1], round(high + margin)),
        )


def compute_window_mean(field: FieldMap, window: Window) -> float:
    """Return a map's mean inside `window`, with each cell weighted by its overlap."""
    values = np.array(field, np.float32)
    return float(compute_area_mean(values, window.x, window.y, window.width, window.height))


def interpolate_map(field: FieldMap, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a map interpolated at the image fractions `x` and `y`, as [y, x]."""

    def compute_weights(fractions: np.ndarray, count: int) -> np.ndarray:
        # The outer half cells are extrapolated, because shading is steepest there.
        position = fractions * count - 0.5
        first = np.clip(np.floor(position), 0, max(count - 2, 0)).astype(int)
        fraction = (position - first)[:, None]
        cells = np.eye(count)
        blend: np.ndarray = (
            cells[first] * (1 - fraction) + cells[np.minimum(first + 1, count - 1)] * fraction
        )
        return blend

    values: np.ndarray = (
        compute_weights(y, len(field)) @ np.array(field) @ compute_weights(x, len(field[0])).T
    )
    return values
