"""Builds observation datasets with the engine's own `ObservationPipeline`.

Within a noise draw, a scene has the same noise at every distance, so that interpolating between
two distances does not average the noise away.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pdaf_calibration.observation_pipeline import ObservationPipeline
from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame, PhaseGrid, Pixels
from pdaf_hw.errors import InputError
from pdaf_hw.sensor.raw_buffer import Lattice, get_image_lattice
from pdaf_hw.sim.devices.frame import compute_grid_from_planes, iterate_pd_sites
from pdaf_hw.sim.physics.on_chip_pdaf import get_on_chip_layout, snap_to_grid_cells
from pdaf_hw.sim.physics.optics import Optics
from pdaf_hw.sim.physics.sensor import Sensor
from pdaf_hw.sim.procedural import sample_signal_level
from pdaf_hw.storage.sweep import Sweep
from pdaf_hw.window import DEFAULT_WINDOW, Window
from pdaf_models.observation import EMPTY_CONTRAST_FEATURES, MeasurementFlags
from pdaf_offline.datasets.simulated_cases import Case
from pdaf_offline.datasets.sweeps import get_true_focus
from pdaf_offline.training.data.observation_dataset import ObservationDataset

ImageScale = Literal["raw", "binned", "magnified", "none"]
"""Sweeps and drivers give imaging pixels at any scale, or give none."""


@dataclass(frozen=True)
class DatasetSpec:
    measurements: MeasurementFlags
    has_contrast: bool = False
    distances: tuple[float, ...] = (9, 19, 31, 45, 62, 82, 108, 140, 180, 230, 295, 375, 480, 620)
    """To each side of focus, in units."""
    second_surface_offsets: tuple[float, ...] = (-42.1, -18.1, 0.1, 18.1, 42.1)
    """A second surface has a sharp peak of its own, which the distances must resolve too."""
    draw_count: int = 4
    is_antithetic: bool = False
    """Half of the draws negate the others' noise, so that averaging them leaves no bias."""

    @property
    def defocus(self) -> np.ndarray:
        return np.array([*(-distance for distance in self.distances[::-1]), 0, *self.distances])


ACTOR_SPEC = DatasetSpec(MeasurementFlags.PHASE, has_contrast=True)
PAPER_SPEC = DatasetSpec(MeasurementFlags.PAPER_PHASE)
TRACKER_SPEC = DatasetSpec(
    MeasurementFlags.PHASE, True, (11, 24, 42, 70, 130, 260, 520), (), 8, is_antithetic=True
)


class _RenderedFrame(Frame):
    """Simulated pixels that bypass the raw buffer, which would return them unchanged."""

    def __init__(self, planes: Pixels, case: Case, image: Pixels | None = None):
        self._planes, self._case = planes.reshape(2, -1, *planes.shape[1:]), case
        self._image = image

    def read_image(self, window: Window) -> Pixels | None:
        return self._image

    def read_planes(self, window: Window) -> Pixels | None:
        return self._planes if self._case.module.layout else None

    def read_grid(self) -> PhaseGrid | None:
        return compute_grid_from_planes(self._planes, self._case.module, self._case.window)


def _measure_values(
    pipeline: ObservationPipeline, frame: Frame, window: Window, spec: DatasetSpec
) -> tuple[float, ...]:
    observation = pipeline.observe(frame, window, 0, spec.measurements)
    if spec.measurements is MeasurementFlags.PHASE and observation.features:
        return observation.features
    if observation.paper_defocus is None:
        raise InputError("training needs PD pixels or a phase grid")
    return (observation.paper_defocus,)


def _measure_contrast(
    pipeline: ObservationPipeline, frame: Frame, window: Window, spec: DatasetSpec
) -> tuple[float, ...]:
    if not spec.has_contrast:
        return ()
    contrast = pipeline.observe(frame, window, 0, MeasurementFlags.CONTRAST).contrast
    return contrast.features if contrast else EMPTY_CONTRAST_FEATURES


def _magnify_centre(lattice: Lattice) -> Lattice:
    return replace(
        lattice,
        x=lattice.x + lattice.columns // 4 * lattice.step_x,
        y=lattice.y + lattice.rows // 4 * lattice.step_y,
        step_x=lattice.step_x // 2,
        step_y=lattice.step_y // 2,
    )


def _bin_pixels(pixels: Pixels) -> Pixels:
    rows, columns = (side // 2 * 2 for side in pixels.shape)
    return sum(pixels[y:rows:2, x:columns:2] for y, x in np.ndindex(2, 2)) // 4  # type: ignore[return-value]


def render_case(
    case: Case, spec: DatasetSpec, level_count: int = 1, image_scale: ImageScale = "raw"
) -> ObservationDataset:
    """Return `case` at its own signal level, and at `level_count` - 1 random ones."""
    module, window = case.module, case.window
    rng = np.random.default_rng([case.seed, 5])
    optics, sensor = Optics(module, case.instance, case.scene), Sensor(module, case.instance)
    pipeline = ObservationPipeline(module, case.make_profile())
    scale = pipeline.lens_scale
    focus = scale.to_units(optics.find_focus_code(window))
    depths = [
        scale.to_units(case.instance.get_code_at(layer.normalised_dioptres)) - focus
        for layer in case.scene.layers
        if isinstance(layer.normalised_dioptres, float)
    ]
    second_surface = max(depths, key=abs) if len(depths) > 1 else rng.uniform(-400, 400)
    extra_defocus = second_surface + np.array(spec.second_surface_offsets)
    defocus = np.sort(np.concatenate([spec.defocus, extra_defocus]))

    layout = module.layout or get_on_chip_layout(module)
    sites = list(iterate_pd_sites(layout, snap_to_grid_cells(module, window)))
    shape = level_count, len(sites), spec.draw_count, sites[0][0].rows, sites[0][0].columns
    noise = rng.standard_normal(shape, np.float32)
    if spec.is_antithetic:
        noise[:, :, 1::2] = -noise[:, :, ::2]
    levels = [case.scene.electrons] + [sample_signal_level(rng) for _ in range(level_count - 1)]
    lattice = get_image_lattice(module, window)
    if image_scale == "magnified":
        lattice = _magnify_centre(lattice)
    image_noise = rng.standard_normal((lattice.rows, lattice.columns), np.float32)

    def render_images(code: float) -> list[Pixels] | list[None]:
        if not spec.has_contrast or image_scale == "none":
            return [None] * level_count
        radiance = optics.render_radiance(lattice, "imaging", code)
        images = [
            sensor.digitise(lattice, "imaging", radiance, level, image_noise) for level in levels
        ]
        return list(map(_bin_pixels, images)) if image_scale == "binned" else images

    values, contrasts = [], []
    for code in map(scale.to_code, focus + defocus):
        radiances = [optics.render_radiance(*site, code) for site in sites]
        for electrons, level_noise, image in zip(levels, noise, render_images(code), strict=True):
            planes = [
                sensor.digitise(*site, radiance, electrons, site_noise)
                for site, radiance, site_noise in zip(sites, radiances, level_noise, strict=True)
            ]
            frames = [_RenderedFrame(draw, case, image) for draw in np.stack(planes, axis=1)]
            values.append([_measure_values(pipeline, frame, window, spec) for frame in frames])
            contrasts.append(_measure_contrast(pipeline, frames[0], window, spec))

    def group_by_level(rows: list[Any]) -> np.ndarray:
        return np.array([rows[index::level_count] for index in range(level_count)], np.float32)

    distances = np.tile(defocus.astype(np.float32), (level_count, 1))
    any_focus = np.full(level_count, np.nan, np.float32)
    return ObservationDataset(
        distances, group_by_level(values), group_by_level(contrasts), any_focus
    )


def measure_sweep(directory: Path, profile: Path | None, spec: DatasetSpec) -> ObservationDataset:
    """Return one sweep. It has one frame for each position, so its noise draws are identical."""
    sweep = Sweep(directory)
    pipeline = ObservationPipeline(sweep.module, Profile.load(profile, sweep.module))
    count = len(spec.defocus) + len(spec.second_surface_offsets)
    focus = pipeline.lens_scale.to_units(get_true_focus(sweep))
    recorded = np.array([pipeline.lens_scale.to_units(code) for code in sweep.codes]) - focus
    # As many distances as a simulated scene has, densest near focus.
    first, last = np.arcsinh(recorded[[0, -1]] / 60)
    requested = np.sinh(np.linspace(first, last, count)) * 60
    indices = np.abs(requested[:, None] - recorded).argmin(axis=1)
    frames = [sweep.get_frame(sweep.codes[index]) for index in indices]
    values = [
        [_measure_values(pipeline, frame, DEFAULT_WINDOW, spec)] * spec.draw_count
        for frame in frames
    ]
    contrasts = [_measure_contrast(pipeline, frame, DEFAULT_WINDOW, spec) for frame in frames]
    defocus = recorded[indices] + np.arange(count) * 1e-3
    parts = defocus, values, contrasts, focus
    return ObservationDataset(*(np.array([part], np.float32) for part in parts))
