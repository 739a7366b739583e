"""Deterministic frames and profiles, whose observations are pinned in a reference file."""

import numpy as np

from pdaf_calibration.profile import Profile
from pdaf_hw.devices import Frame, PhaseGrid
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module, load_module
from pdaf_hw.window import DEFAULT_WINDOW, Window

SMALL_WINDOW = Window(0.13, 0.55, 0.11, 0.14)
STAGGERED_MODULE = Module(
    name="staggered",
    sensor=(1600, 1200),
    layout=Layout(
        sensor=(1600, 1200),
        tile=(16, 16),
        left=[(0, 0), (5, 4), (9, 8)],
        right=[(2, 1), (6, 7), (8, 9)],
    ),
)
CASES = {
    # module, window, is_calibrated, shift in columns or counts
    "sparse": ("chan2019", DEFAULT_WINDOW, False, 0.7),
    "sparse-calibrated": ("chan2019", DEFAULT_WINDOW, True, -1.2),
    "sparse-small": ("chan2019", SMALL_WINDOW, True, 0.4),
    "column-offsets": (STAGGERED_MODULE, Window(0.2, 0.3, 0.5, 0.2), True, 1.0),
    "dense": ("dual-pixel", DEFAULT_WINDOW, False, 2.5),
    "dense-long-shift": ("dual-pixel", Window(0.4, 0.4, 0.08, 0.05), False, -7.0),
    "grid": ("imx708", DEFAULT_WINDOW, True, 120.0),
}


def make_noise(shape, seed):
    """Return uniform values in 0 to 1 from an integer hash, which no NumPy version changes."""
    values = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(seed * 1_000_003)
    for _ in range(3):
        values = (values ^ values >> np.uint64(15)) * np.uint64(0x2C1B3C6D) & np.uint64(0xFFFFFFFF)
    return values.reshape(shape) / 2**32


def make_texture(height, width, shift=0.0, noise_seed=1):
    y, x = np.mgrid[:height, :width]
    waves = (
        np.sin((x - shift) * 1.2 * u**2 + y * (v - 0.5) / 2 + 7 * phase)
        for u, v, phase in make_noise((24, 3), 0)
    )
    return (400 + 20 * sum(waves) + 40 * make_noise(x.shape, noise_seed)).astype(np.uint16)


def make_map(shape, seed, low, high):
    return tuple(map(tuple, (low + (high - low) * make_noise(shape, seed)).tolist()))


class ReferenceFrame(Frame):
    def __init__(self, module, shift):
        self.layout, self.planes, self.grid = module.layout, None, None
        self.image = make_texture(41, 67)
        if layout := module.layout:
            width, height = layout.assembled_size
            sides = np.stack([make_texture(height, width), make_texture(height, width, shift, 2)])
            self.planes = sides.reshape(2, height, -1, layout.pairs).transpose(0, 3, 1, 2).copy()
        else:
            phase = np.rint(shift + 60 * make_noise((12, 16), 3)).astype(np.float32)
            confidence = np.rint(900 * make_noise((12, 16), 4) ** 4).astype(np.float32)
            self.grid = PhaseGrid(phase, confidence)

    def read_planes(self, window):
        return self.layout and self.planes[:, :, *self.layout.get_tile_slices(window)]

    def read_grid(self):
        return self.grid

    def read_image(self, window):
        return self.image


def make_case(name):
    """Return (module, profile, frame, window)."""
    module, window, is_calibrated, shift = CASES[name]
    module = load_module(module) if isinstance(module, str) else module
    profile = Profile.nominal(module)
    if is_calibrated:
        dcc = profile.dcc[0][0]
        update = {
            "dcc": make_map((6, 8), 5, 0.8 * dcc, 1.2 * dcc),
            "phase_offset": make_map((3, 4), 6, -0.1, 0.1),
            "dcc_measured": True,
        }
        if module.layout:
            dead = (make_noise((2, 400, 2), 7) * module.layout.assembled_size).astype(int).tolist()
            update |= {
                "left_gain": make_map((12, 16), 8, 1.0, 1.1),
                "right_gain": make_map((9, 12), 9, 1.3, 1.4),
                "dead_left": tuple(map(tuple, dead[0])),
                "dead_right": tuple(map(tuple, dead[1])),
            }
        profile = profile.model_copy(update=update)
    return module, profile, ReferenceFrame(module, shift), window
