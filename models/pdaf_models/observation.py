"""The measurements of one frame, which are a controller's only input.

Positions are in *units*: 600 over the module's focus range. A *defocus* is the signed travel from
the lens position during the exposure to focus. The feature names are those of the ONNX metadata,
where a defocus is a `move`.
"""

from dataclasses import dataclass
from enum import Flag, StrEnum, auto

TRAVEL_UNITS = 600.0
MISS_UNITS = 37.5
"""Further from focus than this is a miss."""
SHARP_UNITS = 12.5
MIN_TRUSTED_CELL_FRACTION = 0.25
DELAYS = (-3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)
"""The hypotheses of the lens delay, in frames beyond the profile's."""

BANDS = 4
MOVE_FEATURES = ("move", *(f"band{n}_move" for n in range(BANDS)), "depth_skew", "diagonal_move")
SIZE_FEATURES = ("error", "depth_spread", "units_per_column")
PLAIN_FEATURES = (
    "confidence",
    *(f"band{n}_coherence" for n in range(BANDS)),
    *(f"band{n}_log_contrast" for n in range(BANDS)),
    "row_coherence",
    "log_brightness",
    "log_samples",
    "is_grid",
    "dcc_measured",
)
FEATURES = MOVE_FEATURES + SIZE_FEATURES + PLAIN_FEATURES
"""Moves and sizes are in units, so they scale with the DCC; sizes have no sign."""
INDEX = {name: index for index, name in enumerate(FEATURES)}

TILE_COLUMNS, TILE_ROWS = 6, 3
TILES = TILE_COLUMNS * TILE_ROWS
SCALES = ("fine", "coarse", "broad", "calm")
ENERGIES = (*SCALES, *(f"{scale}_tile{n}" for scale in SCALES[:2] for n in range(TILES)))
CONTRAST_FEATURES = (*ENERGIES, "clipped", "pixels")
EMPTY_CONTRAST_FEATURES = (0.0,) * len(CONTRAST_FEATURES)


class MeasurementFlags(Flag):
    """The costly parts of an observation, which are measured only on request."""

    NOTHING = 0
    PHASE = auto()
    PAPER_PHASE = auto()
    CONTRAST = auto()
    GRID_CELLS = auto()


PHASE_AND_CONTRAST = MeasurementFlags.PHASE | MeasurementFlags.CONTRAST


class PhaseStatus(StrEnum):
    """Whether the phase signal has been observed to follow the lens."""

    UNVERIFIED = "unverified"
    VERIFIED = "verified"
    REJECTED = "rejected"
    """It stays constant as the lens moves, as on a sensor without its PD pixels."""
    MISSING = "missing"


@dataclass(frozen=True, slots=True)
class Contrast:
    """Gradient energy over squared brightness, noise included."""

    fine: float
    coarse: float
    """Of 3x binned pixels, which has less noise."""
    very_coarse: float
    """Of 9x binned pixels, which still changes far from focus."""
    trimmed: float
    """The mean of `fine` without its highest blocks."""
    shading_corrected: float
    """`fine`, corrected for nominal lens shading."""
    tiles: tuple[float, ...]
    """`fine` in each tile of the window, and then `coarse`."""
    clipped: bool
    pixels: int
    brightness: float
    dark: bool = False

    @property
    def features(self) -> tuple[float, ...]:
        """As `CONTRAST_FEATURES` names them."""
        return (
            self.fine,
            self.coarse,
            self.very_coarse,
            self.trimmed,
            *self.tiles,
            self.clipped,
            self.pixels,
        )


@dataclass(slots=True)
class Observation:
    lens: float
    """The mean lens position during the exposure."""
    pending: bool = False
    """A move has been sent that is not yet wholly in effect in this frame."""
    shift: float = 0.0
    """As the sensor gives it: in columns, or in counts of grid phase."""
    features: tuple[float, ...] | None = None
    """As `FEATURES` names them; None without a PD signal."""
    paper_defocus: float | None = None
    contrast: Contrast | None = None
    grid_cells: tuple[tuple[float, float], ...] | None = None
    """The defocus in units and the raw confidence of each grid cell in the window."""
    time_s: float = 0.0
    """The midpoint of the window's exposure."""
    horizon_s: float = 1 / 30
    """From `time_s` to the exposures that a move sent now will affect."""
    settling: bool = False
    """The lens may have moved or rung during the exposure, under any plausible delay."""
    extra_delay_frames: float = 0.0
    """The estimated delay beyond the profile's, on which `lens` is based."""
    lens_by_delay: tuple[float, ...] = ()
    delay_probabilities: tuple[float, ...] = ()
    """`lens` under each of `DELAYS`, and their probabilities. Set with `contrast`."""
    lens_unknown: bool = False
    """The lens position was lost, and the move that restores it is still in flight."""
    phase_status: PhaseStatus = PhaseStatus.VERIFIED
    phase_gain: float = 1.0
    """The observed change of `move` for each unit of defocus: 1 if the DCC is exact."""

    @property
    def is_at_rest(self) -> bool:
        return not (self.pending or self.settling)

    @property
    def has_trusted_phase(self) -> bool:
        """False for a grid with few trusted cells, which reads near zero at any defocus."""
        if self.get_feature("is_grid"):
            return self.get_feature("band0_coherence") >= MIN_TRUSTED_CELL_FRACTION
        return self.features is not None

    def get_feature(self, name: str) -> float:
        return self.features[INDEX[name]] if self.features else 0.0

    @property
    def defocus(self) -> float:
        return self.get_feature("move")

    @property
    def confidence(self) -> float:
        return self.get_feature("confidence")
