"""The radiance that reaches a module instance's pixels from a moving scene.

Each layer's texture is blurred once per radius, and a frame samples those slices at the layer's
current shift and scale. Motion blur is the mean of several time samples. The outline of a layer is
computed from the pupil's edge response, so it is exact at any magnification.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from pdaf_hw.module import Module
from pdaf_hw.sensor.raw_buffer import Lattice
from pdaf_hw.sim.moving_scene import Floats, MovingLayer, MovingScene
from pdaf_hw.sim.physics.caching import cache_method
from pdaf_hw.sim.physics.exposure import Exposure
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.optics import (
    MAX_RADIUS_STEP_TEXELS,
    PD_KINDS,
    BaseOptics,
    Optics,
    PixelKind,
    compute_crosstalk,
    get_lattice_coordinates,
)
from pdaf_hw.sim.physics.psf import PeriodicBlurStack, get_slice_position
from pdaf_hw.sim.scene import Plane, Scene, resize_plane
from pdaf_hw.window import Window

MAX_TIME_SAMPLES = 8
MAX_SHIFT_STEP_TEXELS = 1.5
"""The image motion during an exposure that one time sample may represent."""
CROSS_FADE_OCTAVES = 0.25
MIN_SUBJECT_FRACTION = 0.1
"""A layer that fills less of the window is not a correct subject."""
_FAST_FFT_SIZES = np.unique([2**a * 3**b * 5**c for a, b, c in np.ndindex(14, 5, 3)])
_CENTRE_ROW = np.array([0.5])


@dataclass(frozen=True)
class _LayerPose:
    """A layer at each time sample. `x` and `y` are its centre in texels."""

    x: Floats
    y: Floats
    scale: Floats


def fold_scale(scale: float) -> list[tuple[float, float]]:
    """Return `(texture scale, weight)` pairs that represent a magnification of `scale`.

    A real surface has detail at every scale, and a texture does not. So the texture scale wraps by
    a factor of 4 to stay near 1, with a cross-fade at the wrap.
    """
    octave = (math.log2(scale) + 1) % 2 - 1
    weight = 0.5 + (1 - abs(octave)) / (2 * CROSS_FADE_OCTAVES)
    if weight >= 1:
        return [(2**octave, 1.0)]
    return [(2**octave, weight), (2 ** (octave - math.copysign(2, octave)), 1 - weight)]


class MovingOptics(BaseOptics):
    scene: MovingScene

    def __init__(self, module: Module, instance: ModuleInstance, scene: MovingScene):
        super().__init__(module, instance)
        self.scene = scene
        self._get_spectrum = cache_method(self._compute_spectrum, None)
        self._get_stack = cache_method(self._make_stack, None)
        self._get_sample_count = cache_method(self._count_samples, 2)
        self._get_pd_image = cache_method(self._render_samples, 4)
        self._get_crosstalk = lru_cache(maxsize=8)(partial(compute_crosstalk, module, instance))
        self._get_poses = cache_method(self._compute_poses, 4)

    def render_exposure(self, lattice: Lattice, kind: PixelKind, exposure: Exposure) -> Plane:
        sample_count = self._get_sample_count(exposure)
        if kind == "imaging":
            return self._render_samples(lattice, kind, exposure, sample_count)
        left, right = (
            self._get_pd_image(lattice, side, exposure, sample_count) for side in PD_KINDS
        )
        signal, other = (left, right) if kind == "left" else (right, left)
        return signal + (other - signal) * self._get_crosstalk(lattice)

    def render_preview(self, lattice: Lattice, exposure: Exposure) -> Plane:
        return self._render_samples(lattice, "imaging", exposure, 1)

    def render_colour(self, lattice: Lattice, exposure: Exposure) -> Plane:
        colour = np.ones((2, 1, 1), np.float32)
        times_s, codes = exposure.sample_rows(_CENTRE_ROW, 1)
        for layer, pose in zip(self.scene.layers, self._get_poses(exposure, 1), strict=True):
            radius = self._compute_radii(layer, "imaging", times_s, codes).item()
            vertical, horizontal = self._compute_opacity(layer, pose, 0, lattice, "imaging", radius)
            target = np.array(layer.colour, np.float32)[:, None, None]
            colour = colour + (target - colour) * (vertical * horizontal)
        return np.broadcast_to(colour, (2, lattice.rows, lattice.columns))

    def find_focus_code(self, window: Window, time_s: float = 0.0) -> float:
        """Return the code of the layer that fills the most of `window`; the farther if equal."""
        depths = self.scene.get_visible_depths(window, time_s)
        return self.instance.get_code_at(max(depths[::-1], key=lambda pair: pair[0])[1])

    def find_acceptable_codes(self, window: Window, time_s: float) -> list[float]:
        return [
            self.instance.get_code_at(depth)
            for fraction, depth in self.scene.get_visible_depths(window, time_s)
            if fraction >= MIN_SUBJECT_FRACTION
        ]

    def _render_samples(
        self, lattice: Lattice, kind: PixelKind, exposure: Exposure, sample_count: int
    ) -> Plane:
        rows = get_lattice_coordinates(lattice)[1] / self.module.sensor[1]
        times_s, codes = exposure.sample_rows(rows, sample_count)
        poses = self._get_poses(exposure, sample_count)
        radii = [self._compute_radii(layer, kind, times_s, codes) for layer in self.scene.layers]
        total = np.zeros((lattice.rows, lattice.columns), np.float32)
        for sample in range(sample_count):
            # From near to far, so that hidden layers are not rendered.
            transmission: Plane | float = 1.0
            for layer, pose, radius in list(zip(self.scene.layers, poses, radii, strict=True))[
                ::-1
            ]:
                vertical, horizontal = self._compute_opacity(
                    layer, pose, sample, lattice, kind, float(radius[sample].mean())
                )
                if not (vertical.any() and horizontal.any()):
                    continue
                radiance = self._sample_texture(
                    kind, layer, pose, sample, lattice, radius[sample, :, 0]
                )
                if min(vertical.min(), horizontal.min()) > 0.999:
                    total += radiance * transmission
                    break
                weight = vertical * horizontal * transmission
                total += radiance * weight
                transmission = transmission - weight
        total *= (self._compute_illumination(times_s, exposure) / sample_count).astype(np.float32)
        return np.maximum(total, 0, out=total)

    def _count_samples(self, exposure: Exposure) -> int:
        """Return the number of time samples that the motion during `exposure` requires."""
        times_s, codes = exposure.sample_rows(np.linspace(0.3, 0.7, 3), MAX_TIME_SAMPLES)
        steps = 0.0
        poses = self._get_poses(exposure, MAX_TIME_SAMPLES)
        for layer, pose in zip(self.scene.layers, poses, strict=True):
            zoom_texels = np.ptp(np.log(pose.scale)) * self._size_texels[0] / 4
            shift_texels = max(np.ptp(pose.x) + zoom_texels, np.ptp(pose.y))
            radius_change = np.ptp(self._compute_radii(layer, "imaging", times_s, codes), axis=0)
            steps = max(
                steps,
                shift_texels / MAX_SHIFT_STEP_TEXELS,
                radius_change.max() / MAX_RADIUS_STEP_TEXELS,
            )
        return min(int(steps) + 1, MAX_TIME_SAMPLES)

    def _compute_poses(self, exposure: Exposure, sample_count: int) -> list[_LayerPose]:
        """Return each layer's pose. All rows take that of the centre row, so there is no skew."""
        scene, (width, height) = self.scene, self._size_texels
        times_s, codes = (
            array.ravel() for array in exposure.sample_rows(_CENTRE_ROW, sample_count)
        )
        times_s = scene.wrap_time(times_s)
        zoom = 1 + scene.breathing * self._get_focus_depth(codes, "imaging")
        return [
            _LayerPose(
                (0.5 + (layer.centre_x(times_s) + scene.shift_x(times_s) - 0.5) * zoom) * width,
                (0.5 + (layer.centre_y(times_s) + scene.shift_y(times_s) - 0.5) * zoom) * height,
                layer.magnification(times_s) * zoom,
            )
            for layer in scene.layers
        ]

    def _compute_radii(
        self, layer: MovingLayer, kind: PixelKind, times_s: Floats, codes: Floats
    ) -> Floats:
        times_s = self.scene.wrap_time(times_s)
        depth = layer.normalised_dioptres(times_s) + self.scene.infinity_drift(times_s)
        return (self._get_focus_depth(codes, kind) - depth) * self._radius_texels

    def _compute_illumination(self, times_s: Floats, exposure: Exposure) -> Floats:
        """Return the mean illumination of each row, as [row, 1]."""
        scene = self.scene
        amplitude = scene.flicker_depth * np.sinc(scene.flicker_hz * exposure.exposure_ns / 1e9)
        flicker = 1 + amplitude * np.cos(2 * np.pi * scene.flicker_hz * times_s.mean(axis=0))
        return np.asarray(flicker * scene.brightness(scene.wrap_time(times_s)).mean(axis=0))

    def _compute_opacity(
        self,
        layer: MovingLayer,
        pose: _LayerPose,
        sample: int,
        lattice: Lattice,
        kind: PixelKind,
        radius: float,
    ) -> tuple[Plane, Plane]:
        """Return the vertical and horizontal factors of the layer's blurred outline."""
        if layer.size is None:
            return np.ones((1, 1), np.float32), np.ones(1, np.float32)
        radius = math.copysign(max(abs(radius), 1.0), radius)
        factors = []
        for axis, pixels in enumerate(get_lattice_coordinates(lattice)):
            offsets = pixels / self._texel[axis] - (pose.x, pose.y)[axis][sample]
            half_size = layer.size[axis] * self._size_texels[axis] * pose.scale[sample] / 2
            edges = np.array([offsets + half_size, offsets - half_size]) / radius
            inner, outer = np.interp(edges, *self._pupils[kind].edge_responses[axis], 0, 1)
            factors.append(np.abs(inner - outer).astype(np.float32))
        return factors[1][:, None], factors[0]

    def _sample_texture(
        self,
        kind: PixelKind,
        layer: MovingLayer,
        pose: _LayerPose,
        sample: int,
        lattice: Lattice,
        radii: Floats,
    ) -> Plane:
        stack = self._get_stack(
            layer, kind, 0j if kind == "imaging" else self._get_subtexel(lattice)
        )
        (height, width), (x, y) = self._get_spectrum(layer)[1], get_lattice_coordinates(lattice)
        sample_count, images = len(pose.scale), []
        for scale, weight in fold_scale(pose.scale[sample]):
            columns = (x // self._texel[0] - pose.x[sample]) / scale + width / 2
            rows = (y // self._texel[1] - pose.y[sample]) / scale + height / 2
            texels = np.rint(rows).astype(np.intp), np.rint(columns).astype(np.intp)
            position = get_slice_position(radii / scale)
            if sample_count > 3:  # dither between slices over time, instead of interpolating
                dither = (sample * 0.618 + 0.3) % 1
                image = stack.sample_slices((position + dither).astype(np.intp), *texels)
            else:
                index = position.astype(np.intp)
                image = stack.sample_slices(index, *texels)
                fraction = (position - index).astype(np.float32)[:, None]
                image += (stack.sample_slices(index + 1, *texels) - image) * fraction
            images.append(image if weight == 1 else image * np.float32(weight))
        return images[0] if len(images) == 1 else images[0] + images[1]

    def _compute_spectrum(
        self, layer: MovingLayer
    ) -> tuple[NDArray[np.complex64], tuple[int, int]]:
        """Return the FFT of the layer's texture, cropped to a fast size, and that shape."""
        width, height = (round(side) for side in np.multiply(layer.texture_size, self._size_texels))
        texture = np.maximum(resize_plane(layer.radiance, (width, height)), 0)
        height, width = (
            int(_FAST_FFT_SIZES[side >= _FAST_FFT_SIZES][-1]) for side in texture.shape
        )
        return np.fft.rfft2(texture[:height, :width]).astype(np.complex64), (height, width)

    def _make_stack(
        self, layer: MovingLayer, kind: PixelKind, subtexel: complex
    ) -> PeriodicBlurStack:
        return PeriodicBlurStack(*self._get_spectrum(layer), self._pupils[kind], subtexel)


def make_optics(module: Module, instance: ModuleInstance, scene: Scene | MovingScene) -> BaseOptics:
    """Return the renderer for a still or a moving `scene`."""
    if isinstance(scene, MovingScene):
        return MovingOptics(module, instance, scene)
    return Optics(module, instance, scene)
