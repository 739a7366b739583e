"""The limits file of a production line."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from pdaf_calibration.reporting.checks import Limit
from pdaf_hw.errors import InputError
from pdaf_hw.storage.schema import Document, load_toml

Percentage = Annotated[float, Field(ge=0, le=100)]


class CalibrationLimits(Document):
    """Bounds on the values of the checks of these names. Each replaces the built-in bound."""

    flat_field_light: Limit | None = None
    flat_field: Limit | None = None
    dead_pixels: Limit | None = None
    gain_maps: Limit | None = None
    centring: Limit | None = None
    far_chart_light: Limit | None = None
    near_chart_light: Limit | None = None
    chart_light: Limit | None = None
    chart_contrast: Limit | None = None
    standard_chart: Limit | None = None
    travel: Limit | None = None
    infinity: Limit | None = None
    macro: Limit | None = None
    frame_delay: Limit | None = None
    lens_latency: Limit | None = None
    settle_time: Limit | None = None
    hysteresis: Limit | None = None
    flatness: Limit | None = None
    dcc: Limit | None = None
    dcc_uncertainty: Limit | None = None
    dcc_map: Limit | None = None
    phase_offset: Limit | None = None
    verify: Limit | None = None

    def to_mapping(self) -> dict[str, Limit]:
        """Return the bounds that are set, as `Checklist` takes them."""
        return {name: limit for name, limit in self if limit}


class FieldTestLimits(Document):
    """Bounds on each controller's metrics. They have the names of the command's options."""

    min_success: Percentage | None = None
    max_median_ms: NonNegativeFloat | None = None
    max_p95_ms: NonNegativeFloat | None = None
    max_moves: NonNegativeFloat | None = None
    max_reversals: NonNegativeFloat | None = None
    min_sharp: Percentage | None = None
    max_false_focus: Percentage | None = None


class LimitsFile(Document):
    format: Literal[1] = 1
    calibration: CalibrationLimits = CalibrationLimits()
    fieldtest: FieldTestLimits = FieldTestLimits()


def load_limits(path: Path | None) -> LimitsFile:
    """Return the limits in the TOML file at `path`, or none. Raises `InputError` or `OSError`."""
    if path is None:
        return LimitsFile()
    limits = load_toml(path, LimitsFile)
    # A truncated file must not pass modules that the line's specification would reject.
    if not any(limits.model_dump(exclude={"format"}, exclude_none=True).values()):
        raise InputError(f"{path} sets no limit", "add one under [calibration] or [fieldtest]")
    return limits
