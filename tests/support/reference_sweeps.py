"""Sweeps from optics independent of the simulator: Gaussian blur and a Fourier shift."""

from dataclasses import dataclass

import numpy as np

from pdaf_hw.layout import Layout
from pdaf_hw.storage.sweep import SweepManifest, SweepWriter

BLACK, WHITE = 64, 1023


@dataclass(frozen=True)
class ReferenceOptics:
    sparse: bool = True
    size: tuple[int, int] = (200, 80)
    """Of the assembled images."""
    columns_over_range: float = 3.0
    saturation_codes: float = 1e9
    focus: float = 300.0
    offset_columns: float = 0.0
    blur_over_range: float = 5.0
    edge_loss: float = 0.0
    """The fraction of the shift that is lost at the left and right edges."""
    target: str = "texture"
    image: str | None = "whole"
    level: float = 250.0
    step: int = 20
    stuck_at: float | None = None
    other_depth: tuple[str, float] | None = None
    """Where a second depth lies, and how many codes away it focuses."""
    flicker: float = 0.0
    seed: int = 0

    @property
    def dcc(self):
        return -600 / self.columns_over_range


def _make_target(optics, rng, shape):
    if optics.target == "blank":
        return np.ones(shape)
    if optics.target.endswith("bars"):
        period = rng.uniform(18, 50) if optics.target == "bars" else 6.3
        return np.ones(shape) + 0.6 * np.tanh(4 * np.sin(2 * np.pi * np.arange(shape[1]) / period))
    radius = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    slope = {"texture": 1.0, "white noise": 0.3, "faint": 1.0}[optics.target]
    noise = np.fft.irfft2(
        np.fft.rfft2(rng.standard_normal(shape)) / (radius + 0.01) ** slope, shape
    )
    return np.exp((0.1 if optics.target == "faint" else 0.4) * noise / noise.std())


def _compute_depth_mask(optics, x, y):
    """Return each pixel's fraction of the second depth."""
    return {
        "half": x > 0,
        "box": (abs(x) < 0.35) & (abs(y) < 0.4),
        "ramp": (x + 1) / 2,
        "fence": np.sin(60 * x) > 0,
    }[optics.other_depth[0]] + 0 * x * y


def write_sweep(directory, optics):
    rng = np.random.default_rng(optics.seed)
    width, height = optics.size
    zoom = 2 if optics.sparse else 1
    shape = height * zoom, width * zoom
    spectrum = np.fft.rfft2(_make_target(optics, rng, shape))
    fy, fx = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])
    x, y = np.linspace(-1, 1, shape[1]), np.linspace(-1, 1, shape[0])[:, None]

    def render_plane(defocus, side, sensitivity):
        saturated = optics.saturation_codes * np.tanh(defocus / optics.saturation_codes)
        shift = zoom * (optics.offset_columns - sensitivity * saturated / optics.dcc) * side / 2
        below = 0.25 if optics.sparse and side > 0 else 0
        variance = 0.3 + (zoom * optics.blur_over_range * defocus / 600) ** 2
        blur = np.exp(-2 * np.pi**2 * variance * (fx**2 + (fy / zoom) ** 2))
        phase_ramp = np.exp(-2j * np.pi * fx * shift) * np.exp(2j * np.pi * fy * below)
        return np.fft.irfft2(spectrum * blur * phase_ramp, shape)

    def render_radiance(code, side):
        defocus = (code if optics.stuck_at is None else optics.stuck_at) - optics.focus
        image = render_plane(defocus, side, 1)
        if optics.edge_loss and side:
            image += (render_plane(defocus, side, 1 - optics.edge_loss) - image) * x**2
        if optics.other_depth:
            fraction, image = _compute_depth_mask(optics, x, y), 0
            steps = 5 if optics.other_depth[0] == "ramp" else 1
            for n in range(steps + 1):
                layer = render_plane(defocus - optics.other_depth[1] * n / steps, side, 1)
                image += layer * np.maximum(1 - abs(fraction * steps - n), 0)
        return image * (1 + side * (0.08 + 0.1 * x)) / (1 + 0.4 * (x**2 + y**2))

    def digitise_radiance(image):
        signal = image.clip(min=0) * level
        noisy = signal + np.sqrt(0.25 * signal + 2) * rng.standard_normal(signal.shape)
        return np.rint(BLACK + noisy).clip(0, WHITE)

    def sample_sites(image):
        if not optics.sparse:
            return image
        assembled = image[::2, ::2].copy()
        assembled[:, 1::2] = image[1::2, 2::4]
        return assembled

    if optics.sparse:
        sensor = width * 8, height * 16
        layout = Layout(
            sensor=sensor, tile=(16, 16), left=((0, 0), (8, 8)), right=((0, 2), (8, 10))
        )
    else:
        sensor = optics.size
        layout = Layout(sensor=sensor, tile=(1, 1), left=((0, 0),), right=((0, 0),))
    rect, kept = None, np.s_[:, :]
    if optics.image == "centre":
        rect = sensor[0] * 3 // 8, sensor[1] * 3 // 8, sensor[0] // 4, sensor[1] // 4
        kept = tuple(slice(side * 3 // 8, side * 5 // 8) for side in shape)
    levels = {"black_level": BLACK, "white_level": WHITE}
    manifest = SweepManifest(
        format=1, lens_range=(0, 600), layout=layout, image_rect=rect, **levels
    )
    writer = SweepWriter(directory, manifest)
    for code in range(0, 601, optics.step):
        level = optics.level * (1 + optics.flicker * rng.standard_normal())
        writer.add_images(
            code,
            left=digitise_radiance(sample_sites(render_radiance(code, -1))),
            right=digitise_radiance(sample_sites(render_radiance(code, 1))),
        )
        if optics.image:
            writer.add_images(code, image=digitise_radiance(render_radiance(code, 0)[kept]))
    writer.write_manifest()
    return directory
