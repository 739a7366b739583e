"""A simulated frame, whose pixels are rendered when they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pdaf_hw.devices import PhaseGrid, Pixels
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module
from pdaf_hw.sensor.embedded_data import decode_grid, encode_grid
from pdaf_hw.sensor.raw_buffer import (
    IMAGE_PITCH,
    Bytes,
    Lattice,
    RawFormat,
    RawFrame,
    get_image_lattice,
    get_pd_lattices,
)
from pdaf_hw.sim.physics import on_chip_pdaf
from pdaf_hw.sim.physics.exposure import Exposure
from pdaf_hw.sim.physics.optics import BaseOptics, PixelKind, get_lattice_coordinates
from pdaf_hw.sim.physics.sensor import FULL_SCALE_ELECTRONS, Sensor
from pdaf_hw.sim.scene import DISPLAY_GAMMA, Plane
from pdaf_hw.window import FULL_FRAME, Window

RED_BLUE_SENSITIVITY = (0.55, 0.6)
"""Relative to green, for a grey surface."""
MAX_RGB_WIDTH = 900


def iterate_pd_sites(layout: Layout, window: Window) -> Iterator[tuple[Lattice, PixelKind]]:
    """Yield the lattice and the side of each PD plane in `window`."""
    for index, lattice in enumerate(get_pd_lattices(layout, window)):
        yield lattice, "left" if index < layout.pairs else "right"


def compute_grid_from_planes(planes: Pixels, module: Module, window: Window) -> PhaseGrid | None:
    """Return the phase grid after an embedded-data round trip. It is empty outside `window`."""
    assert module.grid
    cells = window.get_cell_slices(*module.grid)
    phase, confidence = np.zeros((2, *module.grid[::-1]), np.float32)
    rows, columns = phase[cells].shape
    phase[cells], confidence[cells] = on_chip_pdaf.correlate_cells(planes, module, columns, rows)
    return decode_grid(encode_grid(PhaseGrid(phase, confidence)))


@dataclass(frozen=True)
class FrameSource:
    """Everything but the timing that determines a frame. Any thread may render from it."""

    optics: BaseOptics
    sensor: Sensor
    raw_format: RawFormat
    seed: int
    electrons: float
    analogue_gain: float


class SimFrame(RawFrame):
    """A frame with an RGGB colour filter. The imaging pixels used for focusing are green."""

    def __init__(
        self, source: FrameSource, exposure: Exposure, sequence: int, has_exposure_times: bool
    ):
        raw_format = source.raw_format
        placeholder = np.broadcast_to(np.uint8(0), (raw_format.height, raw_format.stride))
        super().__init__(
            placeholder, raw_format, source.optics.module, sequence, exposure.timestamp_ns
        )
        if has_exposure_times:
            self.exposure_ns, self.readout_ns = exposure.exposure_ns, exposure.readout_ns
        self.analogue_gain = source.analogue_gain
        self._source, self._optics, self._exposure = source, source.optics, exposure
        self._is_closed = False

    def read_planes(self, window: Window) -> Pixels | None:
        return self._render_planes(self.module.layout, window) if self.module.layout else None

    def read_image(self, window: Window) -> Pixels:
        return self._render_pixels(get_image_lattice(self.module, window), "imaging")

    def read_decimated_image(self, window: Window) -> Pixels:
        return self._render_pixels(get_image_lattice(self.module, window).decimate(), "imaging")

    def read_planes_and_image(self, window: Window) -> tuple[Pixels | None, Pixels]:
        return self.read_planes(window), self.read_decimated_image(window)

    def read_grid(self) -> PhaseGrid | None:
        if self.module.grid is None or not self._optics.instance.has_pd_pixels:
            return None
        window = on_chip_pdaf.snap_to_grid_cells(self.module, self._optics.scene.covers)
        planes = self._render_planes(on_chip_pdaf.get_on_chip_layout(self.module), window)
        return compute_grid_from_planes(planes, self.module, window)

    def read(self, lattices: Sequence[Lattice]) -> Pixels:
        """Return Bayer pixels as [lattice, row, column], interpolated from every fourth pixel."""
        coarse = get_image_lattice(self.module, FULL_FRAME)
        green = self._optics.render_exposure(coarse, "imaging", self._exposure)
        colour = self._optics.render_colour(coarse, self._exposure)
        red, blue = green * colour * np.array(RED_BLUE_SENSITIVITY, np.float32)[:, None, None]
        pd_planes = []
        if self.module.layout and self._optics.instance.has_pd_pixels:
            sites = iterate_pd_sites(self.module.layout, FULL_FRAME)
            pd_planes = [(site[0], self._render_pixels(*site)) for site in sites]
        images = []
        for lattice in lattices:
            x, y = get_lattice_coordinates(lattice)
            channels = x % 2 + y[:, None] % 2
            radiance = np.empty(channels.shape, np.float32)
            for channel, plane in enumerate((red, green, blue)):
                if (mask := channels == channel).any():
                    np.copyto(radiance, _resample_plane(plane, coarse, lattice), where=mask)
            images.append(self._digitise(lattice, "imaging", radiance))
            for pd_lattice, pixels in pd_planes:
                pd_x, pd_y = get_lattice_coordinates(pd_lattice)
                images[-1][np.ix_(np.isin(y, pd_y), np.isin(x, pd_x))] = pixels[
                    np.ix_(np.isin(pd_y, y), np.isin(pd_x, x))
                ]
        return np.stack(images)

    def read_rgb(self) -> NDArray[np.uint8]:
        """Return what an ideal ISP would output: no noise, shading or PD sites."""
        width, height = self.module.sensor
        pitch = IMAGE_PITCH * -(-width // (IMAGE_PITCH * MAX_RGB_WIDTH))
        lattice = Lattice(0, 0, pitch, pitch, width // pitch, height // pitch)
        level = self._source.analogue_gain * self._source.electrons / FULL_SCALE_ELECTRONS
        green = self._optics.render_preview(lattice, self._exposure)
        green = green * np.float32(level)
        red, blue = green * self._optics.render_colour(lattice, self._exposure)
        rgb = np.empty((*green.shape, 3), np.uint8)
        for channel, plane in enumerate((red, green, blue)):
            rgb[..., channel] = np.clip(plane, 1e-6, 1) ** np.float32(1 / DISPLAY_GAMMA) * 255
        return rgb

    def render_raw_buffer(self) -> Bytes:
        """Return the whole frame in `format`, as [row, byte]."""
        width, height = self.module.sensor
        buffer = np.zeros((self.format.height, self.format.stride), np.uint8)
        lattices = [Lattice(x, y, 2, 2, width // 2, height // 2) for x, y in np.ndindex(2, 2)]
        for lattice, pixels in zip(lattices, self.read(lattices), strict=True):
            self.format.write(buffer, lattice, pixels)
        return buffer

    def close(self) -> None:
        self._is_closed = True
        super().close()

    def _render_planes(self, layout: Layout, window: Window) -> Pixels:
        planes = np.stack([self._render_pixels(*site) for site in iterate_pd_sites(layout, window)])
        return planes.reshape(2, -1, *planes.shape[1:])

    def _render_pixels(self, lattice: Lattice, kind: PixelKind) -> Pixels:
        if not self._optics.instance.has_pd_pixels:
            kind = "imaging"
        radiance = self._optics.render_exposure(lattice, kind, self._exposure)
        return self._digitise(lattice, kind, radiance)

    def _digitise(self, lattice: Lattice, kind: PixelKind, radiance: Plane) -> Pixels:
        if self._is_closed:
            raise RuntimeError("the frame is closed")
        source = self._source
        # Seeded by frame, so that what one controller reads does not change another's noise.
        seed = [source.seed, self.sequence, lattice.x, lattice.y, kind == "left"]
        noise = np.random.default_rng(seed).standard_normal(radiance.shape, np.float32)
        return source.sensor.digitise(
            lattice, kind, radiance, source.electrons, noise, source.analogue_gain
        )


def _resample_plane(plane: Plane, source: Lattice, target: Lattice) -> Plane:
    """Interpolate `plane`, which is sampled at `source`, at the pixels of `target`."""
    margin = 2 + max(target.step_x, target.step_y) // IMAGE_PITCH
    image = Image.fromarray(np.pad(plane, margin, mode="edge"))
    scale_x, scale_y = target.step_x / source.step_x, target.step_y / source.step_y
    left = (target.x - source.x) / source.step_x + margin + (1 - scale_x) / 2
    top = (target.y - source.y) / source.step_y + margin + (1 - scale_y) / 2
    box = left, top, left + target.columns * scale_x, top + target.rows * scale_y
    return np.asarray(image.resize((target.columns, target.rows), Image.Resampling.BICUBIC, box))
