"""Renders what real light-field cameras record: misaligned views and raw lenslet images."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from scipy import ndimage

from pdaf_offline.lightfield.light_field import Array, Floats, LightField

WHITE_LEVEL = 4095
BLACK_LEVEL = 64
READ_NOISE_DN = 2.0
BAYER_SENSITIVITIES = (0.6, 1.0, 0.7)


def misalign_views(
    field: LightField, shift_px: float, rotation_degrees: float, gain: float = 0.0, seed: int = 0
) -> LightField:
    """Return `field` with Gaussian mounting and gain errors of these standard deviations.

    The centre view is unchanged, because it defines the coordinates of the ground truth.
    """
    rng = np.random.default_rng(seed)
    views = field.views.numpy().copy()
    size = field.bounds.width, field.bounds.height
    for index in np.flatnonzero(field.offsets.any(axis=1)):
        matrix: Array = cv2.getRotationMatrix2D(
            (size[0] / 2, size[1] / 2), rng.normal(0, rotation_degrees), 1
        )
        matrix[:, 2] += rng.normal(0, shift_px, 2)
        view_gain = rng.normal(1, gain)
        for plane in views[index]:
            warped = cv2.warpAffine(
                plane, matrix, size, None, cv2.INTER_LANCZOS4, cv2.BORDER_REPLICATE
            )
            plane[:] = (warped * view_gain + 0.5).clip(0, field.white_level)
    return replace(field, views=torch.from_numpy(views))


@dataclass(frozen=True)
class PlenopticCamera:
    """An unfocused plenoptic camera with 12-bit samples, vignetting and read noise.

    One pitch is one pixel of the source views, and one sensor pixel is one step of their grid.
    """

    pitch_px: float = 10.3
    rotation_degrees: float = 0.4
    is_hexagonal: bool = False
    bayer: str | None = None

    def render_images(self, field: LightField, seed: int = 0) -> tuple[Array, Array, Array]:
        """Return the uint16 raw, white and dark images of a full, odd, square grid of views."""
        rng = np.random.default_rng(seed)
        width, height = field.bounds.width, field.bounds.height
        y, x = np.indices((int(height * self.pitch_px), int(width * self.pitch_px)), np.float32)
        middle = complex(x.shape[1] / 2 + 1.3, x.shape[0] / 2 - 2.1)
        to_pitches = complex(np.exp(-1j * np.radians(self.rotation_degrees)) / self.pitch_px)
        points = (x + 1j * y - middle) * to_pitches
        centres = self._find_nearest_centres(points)
        angles = (points - centres) * self.pitch_px
        aperture = np.clip((0.5 * self.pitch_px - np.abs(angles)) / 1.2 + 0.3, 0, 1)
        response = aperture * (1 - 0.8 * np.abs(angles / self.pitch_px) ** 2)
        response *= 1 - 0.3 * np.abs(points / complex(width / 2, height / 2)) ** 2
        positions = centres + complex(width // 2, height // 2)
        if self.bayer:
            colours = np.array(["RGB".index(name) for name in self.bayer]).reshape(2, 2)
            channels = colours[y.astype(int) % 2, x.astype(int) % 2]
            response *= np.take(BAYER_SENSITIVITIES, channels)
            radiance = np.choose(
                channels, [_sample_rays(field, c, positions, angles) for c in range(3)]
            )
        else:
            radiance = _sample_rays(field, None, positions, angles)

        def digitise_signal(signal: Array) -> Array:
            noise = READ_NOISE_DN * rng.standard_normal(x.shape, np.float32)
            samples = signal * 0.95 * (WHITE_LEVEL - BLACK_LEVEL) + BLACK_LEVEL + noise
            return np.asarray(np.rint(samples).clip(0, WHITE_LEVEL), np.uint16)

        return (
            digitise_signal(radiance * response),
            digitise_signal(response),
            digitise_signal(0 * x),
        )

    def _find_nearest_centres(self, points: Array) -> Array:
        if not self.is_hexagonal:
            return np.asarray(np.rint(points))
        # A hexagonal lattice is two rectangular lattices, half a cell apart.
        even, odd = (
            np.rint((points - shift).real)
            + 1j * 3**0.5 * np.rint((points - shift).imag / 3**0.5)
            + shift
            for shift in (0, complex(1, 3**0.5) / 2)
        )
        is_even: Array = abs(points - even) < abs(points - odd)
        return np.asarray(np.where(is_even, even, odd))


def _sample_rays(field: LightField, channel: int | None, positions: Array, angles: Array) -> Floats:
    """Interpolate the light field: by cubic splines within a view, and linearly between views."""
    radius = field.angular_radius
    columns, rows = (part.clip(-radius, radius).ravel() for part in (angles.real, angles.imag))
    coordinates = np.stack([positions.imag.ravel(), positions.real.ravel()])
    radiance = np.zeros(positions.size, np.float32)
    for row in range(-radius, radius + 1):
        in_row = np.flatnonzero(np.abs(rows - row) < 1)
        for column in range(-radius, radius + 1):
            pixels = in_row[np.abs(columns[in_row] - column) < 1]
            view = field.crop_views([field.find_nearest_view(column, row)], field.bounds, channel)
            values = ndimage.map_coordinates(
                view[0].numpy(), coordinates[:, pixels], mode="nearest"
            )
            weights = (1 - np.abs(columns[pixels] - column)) * (1 - np.abs(rows[pixels] - row))
            radiance[pixels] += weights * values
    return radiance.reshape(positions.shape)


def find_decoded_origin(source: LightField, decoded: LightField) -> tuple[int, int]:
    """Return the (x, y) in `source`'s views of the first pixel of the `decoded` views."""
    image, template = (
        field.crop_views([field.centre_index], field.bounds)[0].numpy()
        for field in (source, decoded)
    )
    scores = cv2.matchTemplate(image, template[2:-2, 2:-2], cv2.TM_CCOEFF_NORMED)
    x, y = cv2.minMaxLoc(scores)[3]
    return x - 2, y - 2
