"""The radiance that reaches a module instance's pixels from a still scene."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import Lattice, get_image_lattice
from pdaf_hw.sim.moving_scene import MovingScene
from pdaf_hw.sim.physics.caching import cache_method
from pdaf_hw.sim.physics.exposure import Exposure
from pdaf_hw.sim.physics.module_instance import MEASURED_SEPARATION, ModuleInstance
from pdaf_hw.sim.physics.psf import (
    BlurStack,
    Pupil,
    Pyramid,
    make_split_pupils,
    slice_with_reflection,
)
from pdaf_hw.sim.scene import Plane, Scene, resize_plane
from pdaf_hw.window import Window

PixelKind = Literal["left", "right", "imaging"]
PD_KINDS: tuple[PixelKind, PixelKind] = ("left", "right")

TYPICAL_BLUR_OVER_TRAVEL = 0.013
"""Blur radius from infinity to macro, divided by the sensor's width, where no DCC gives it."""
CORNER_SENSITIVITY_LOSS = 0.5
MAX_TIME_SAMPLES = 6
MAX_RADIUS_STEP_TEXELS = 0.7
"""The change of blur radius during an exposure that one time sample may represent."""
NEGLIGIBLE_RADIUS_TEXELS = 0.05


def get_blur_px_per_travel(module: Module, instance: ModuleInstance) -> float:
    """Return the signed blur radius in pixels of a subject at infinity, with the lens at macro."""
    typical = ModuleInstance.make_typical(module)
    travel = typical.macro_code - typical.infinity_code
    radius = TYPICAL_BLUR_OVER_TRAVEL * module.sensor[0]
    if module.layout and module.dcc:
        column_px = module.layout.tile[0] / module.layout.pairs
        radius = -travel / module.dcc * column_px / MEASURED_SEPARATION
    return radius * instance.blur_scale * (instance.macro_code - instance.infinity_code) / travel


def get_lattice_coordinates(lattice: Lattice) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the sensor x of each column, and the sensor y of each row."""
    return (
        lattice.x + lattice.step_x * np.arange(lattice.columns),
        lattice.y + lattice.step_y * np.arange(lattice.rows),
    )


def get_field_position(
    module: Module, instance: ModuleInstance, lattice: Lattice
) -> tuple[Plane, Plane]:
    """Return each pixel's x and y from the optical axis, where 1 is the half diagonal."""
    (width, height), (x, y) = module.sensor, get_lattice_coordinates(lattice)
    half_diagonal = np.hypot(width, height) / 2
    field_x = (x - width * (0.5 + instance.decentre[0])) / half_diagonal
    field_y = (y - height * (0.5 + instance.decentre[1])) / half_diagonal
    return field_x.astype(np.float32), field_y.astype(np.float32)[:, None]


def compute_crosstalk(module: Module, instance: ModuleInstance, lattice: Lattice) -> Plane:
    """Return the fraction of each PD pixel's signal that comes from the other half pupil."""
    x, y = get_field_position(module, instance, lattice)
    return (x**2 + y**2) * np.float32(CORNER_SENSITIVITY_LOSS / 2)


class BaseOptics(ABC):
    """Renders `scene` on a grid of texels, which are usually 2x2 pixels."""

    scene: Scene | MovingScene

    def __init__(self, module: Module, instance: ModuleInstance):
        self.module, self.instance = module, instance
        layout = module.layout
        self._has_shared_microlens = layout is not None and layout.shared_microlens
        if layout and layout.shared_microlens:
            self._texel = layout.tile
        else:
            self._texel = (1, 1) if layout and (layout.tile[0] | layout.tile[1]) % 2 else (2, 2)
        self._size_texels = module.sensor[0] / self._texel[0], module.sensor[1] / self._texel[1]
        self._radius_texels = get_blur_px_per_travel(module, instance) / self._texel[0]
        pupils = make_split_pupils(
            instance.separation, instance.pupil_aspect, instance.split_offset, instance.split_angle
        )
        left, right = pupils[::-1] if instance.swapped else pupils
        self._pupils = {"left": left, "right": right, "imaging": Pupil(instance.pupil_aspect)}

    @abstractmethod
    def render_exposure(self, lattice: Lattice, kind: PixelKind, exposure: Exposure) -> Plane:
        """Return the radiance at each pixel, averaged over the exposure of its row."""

    @abstractmethod
    def render_preview(self, lattice: Lattice, exposure: Exposure) -> Plane:
        """Return a cheaper approximation of `render_exposure` for imaging pixels."""

    @abstractmethod
    def render_colour(self, lattice: Lattice, exposure: Exposure) -> Plane:
        """Return red and blue relative to green, as [2, row, column], for a full-frame lattice."""

    @abstractmethod
    def find_focus_code(self, window: Window, time_s: float = 0.0) -> float:
        """Return the ground-truth lens code for `window` at the scene time `time_s`."""

    def find_acceptable_codes(self, window: Window, time_s: float) -> list[float]:
        """Return the lens code of each subject on which focus is correct."""
        return [self.find_focus_code(window, time_s)]

    def _get_subtexel(self, lattice: Lattice) -> complex:
        if self._has_shared_microlens:
            return 0j
        return complex(lattice.x % self._texel[0], lattice.y % self._texel[1]) / self._texel[0]

    def _get_focus_depth(
        self, lens_codes: float | NDArray[np.float64], kind: PixelKind
    ) -> NDArray[np.float64]:
        """Return the normalised dioptres that are sharp on pixels of `kind`."""
        offset = self.instance.pd_focus_error if kind in PD_KINDS else 0.0
        return self.instance.get_normalised_dioptres_at(np.asarray(lens_codes, float)) + offset


class Optics(BaseOptics):
    """Renders a still scene, with a depth for each texel."""

    scene: Scene

    def __init__(self, module: Module, instance: ModuleInstance, scene: Scene):
        super().__init__(module, instance)
        self.scene = scene
        width, height = self._size_texels
        self._origin = round(scene.covers.x * width), round(scene.covers.y * height)
        size = round(scene.covers.width * width), round(scene.covers.height * height)
        self._layers: list[tuple[list[Pyramid], float | Plane]] = []
        for layer in scene.layers:
            planes = [np.maximum(resize_plane(layer.radiance, size), 0)]
            if layer.opacity is not None:
                opacity = np.clip(resize_plane(layer.opacity, size), 0, 1)
                planes = [planes[0] * opacity, opacity]
            depth = layer.normalised_dioptres
            if isinstance(depth, np.ndarray):
                depth = resize_plane(depth, size, smooth=False)
            self._layers.append(([Pyramid(plane) for plane in planes], depth))
        self._get_stacks = cache_method(self._make_stacks, 16)
        self._get_colour = cache_method(self._resize_colour, 2)
        self._get_radiance = cache_method(self.render_radiance, 8)
        self._get_focus_code = cache_method(self._find_contrast_peak, 4)

    def render_exposure(self, lattice: Lattice, kind: PixelKind, exposure: Exposure) -> Plane:
        if not exposure.lens.steps:
            return self._get_radiance(lattice, kind, exposure.lens.base_code)
        rows = get_lattice_coordinates(lattice)[1] / self.module.sensor[1]
        _, codes = exposure.sample_rows(rows, MAX_TIME_SAMPLES)
        radii = self._get_focus_depth(codes, kind) * self._radius_texels
        if np.ptp(radii) < NEGLIGIBLE_RADIUS_TEXELS:
            return self.render_radiance(lattice, kind, float(codes.mean()))
        if np.ptp(radii, axis=0).max() < MAX_RADIUS_STEP_TEXELS:
            return self.render_radiance(lattice, kind, codes.mean(axis=0))
        mean: Plane = np.mean([self.render_radiance(lattice, kind, rows) for rows in codes], axis=0)
        return mean

    def render_preview(self, lattice: Lattice, exposure: Exposure) -> Plane:
        return self._get_radiance(lattice, "imaging", round(exposure.compute_mean_code()))

    def render_colour(self, lattice: Lattice, exposure: Exposure) -> Plane:
        return self._get_colour((lattice.columns, lattice.rows))

    def render_radiance(
        self, lattice: Lattice, kind: PixelKind, lens_code: float | NDArray[np.float64]
    ) -> Plane:
        """Return the radiance before shading and noise, for one code or one for each [row, 1]."""
        focus = self._get_focus_depth(lens_code, kind)
        layers, crosstalk = self._get_stacks(lattice, kind)

        def apply_blur(stack: BlurStack, radius: NDArray[np.float64]) -> Plane:
            blurred = stack.interpolate(radius)
            if kind == "imaging":
                return blurred
            # The other half pupil's kernel is approximately this one's mirror image.
            return blurred + (stack.interpolate(-radius) - blurred) * crosstalk

        total = np.zeros((lattice.rows, lattice.columns), np.float32)
        for stacks, depth in layers:
            radius = (focus - depth) * self._radius_texels
            if len(stacks) == 2:
                total *= 1 - apply_blur(stacks[1], radius)
            total += apply_blur(stacks[0], radius)
        return total

    def find_focus_code(self, window: Window, time_s: float = 0.0) -> float:
        """Return the code at which the noise-free image in `window` has the most contrast."""
        return self._get_focus_code(window)

    def _find_contrast_peak(self, window: Window) -> float:
        lattice = get_image_lattice(self.module, window)
        depths = [depth for _, depth in self._get_stacks(lattice, "imaging")[0]]
        far, near = min(map(np.min, depths)), max(map(np.max, depths))
        if far == near:
            return self.instance.get_code_at(float(near))

        def compute_contrast(depth: float) -> float:
            image = self.render_radiance(lattice, "imaging", self.instance.get_code_at(depth))
            return sum(float(np.square(np.diff(image, axis=axis)).sum()) for axis in (0, 1))

        if all(np.ndim(depth) == 0 for depth in depths):
            coarse = np.array(depths)
        else:
            coarse = np.linspace(far, near, int((near - far) / 0.025) + 2)
        best = max(coarse, key=compute_contrast)
        fine = np.clip(best + np.linspace(-0.015, 0.015, 7), far, near)
        return self.instance.get_code_at(float(max(np.unique(fine), key=compute_contrast)))

    def _resize_colour(self, size: tuple[int, int]) -> Plane:
        if self.scene.colour is None:
            return np.ones((2, *size[::-1]), np.float32)
        return np.stack([resize_plane(plane, size) for plane in self.scene.colour]).clip(0)

    def _make_stacks(
        self, lattice: Lattice, kind: PixelKind
    ) -> tuple[list[tuple[list[BlurStack], float | Plane]], Plane]:
        step_x, step_y = lattice.step_x // self._texel[0], lattice.step_y // self._texel[1]
        x = lattice.x // self._texel[0] - self._origin[0]
        y = lattice.y // self._texel[1] - self._origin[1]
        columns = range(x, x + lattice.columns * step_x, step_x)
        rows = range(y, y + lattice.rows * step_y, step_y)
        pupil, subtexel = self._pupils[kind], self._get_subtexel(lattice)
        layers = [
            (
                [BlurStack(pyramid, pupil, rows, columns, subtexel) for pyramid in pyramids],
                slice_with_reflection(depth, rows, columns)
                if isinstance(depth, np.ndarray)
                else depth,
            )
            for pyramids, depth in self._layers
        ]
        return layers, compute_crosstalk(self.module, self.instance, lattice)
