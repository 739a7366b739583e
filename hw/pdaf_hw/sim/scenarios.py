"""Named moving scenes. Each is at rest for `LEAD_IN_S`, moves, and is at rest for `REST_S`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pdaf_hw.errors import InputError
from pdaf_hw.module import Module
from pdaf_hw.sim import textures
from pdaf_hw.sim.moving_scene import Curve, Floats, MovingLayer, MovingScene
from pdaf_hw.sim.procedural import procedural_scene
from pdaf_hw.sim.scene import DAYLIGHT_ELECTRONS, Scene
from pdaf_hw.window import DEFAULT_WINDOW, FULL_FRAME, Window

LEAD_IN_S = 1.5
REST_S = 1.5
CURVE_STEP_S = 0.002
TEXTURE_REGION = Window(0.23, 0.31, 0.54, 0.38)
"""The size of generated textures, which are tiled."""
WALK_DISTANCES_M = (3.0, 0.25)
WALK_SPEED_M_PER_S = 1.0
HAND_HELD_DISTANCES_M = (0.4, 0.15)
HAND_HELD_HZ = 0.5
SHAKE_RMS = 0.004
"""In image widths: about 0.3 degrees."""
MAX_OCCLUSION_S = 0.3


@dataclass(frozen=True)
class _ScenarioBuilder:
    """`subject` is a still, unbounded layer at the depth of the source scene."""

    subject: MovingLayer
    macro_dioptres: float
    rng: np.random.Generator

    def make_walk(self, start_m: float, end_m: float) -> MovingScene:
        duration_s = abs(end_m - start_m) / WALK_SPEED_M_PER_S
        times_s = _make_times(duration_s)
        subject = self._move_in_depth(times_s, np.linspace(start_m, end_m, len(times_s)))
        # The subject just fills the default window at its farthest.
        min_magnification = float(subject.magnification(times_s).min())
        size = 0.56 / min_magnification, 0.6 / min_magnification
        return _make_scene(duration_s, self._make_background(), replace(subject, size=size))

    def make_hand_held(self) -> MovingScene:
        duration_s = 2 / HAND_HELD_HZ
        times_s, (far_m, near_m) = _make_times(duration_s), HAND_HELD_DISTANCES_M
        cycle = np.cos(2 * np.pi * HAND_HELD_HZ * (times_s - LEAD_IN_S))
        subject = self._move_in_depth(times_s, np.interp(cycle, (-1, 1), (near_m, far_m)))
        return _make_scene(duration_s, subject, **self._make_shake(duration_s))

    def make_crossing(self) -> MovingScene:
        """A subject starts in the default window, and approaches while it moves to either side."""
        times_s = _make_times(4.0)
        subject = self._move_in_depth(times_s, np.linspace(0.5, 0.3, len(times_s)))
        centre_x = 0.5 + 0.25 * np.sin(2 * np.pi * (times_s - LEAD_IN_S) / 4)
        subject = replace(subject, centre_x=Curve(times_s, centre_x), size=(0.62, 0.6))
        return _make_scene(4.0, self._make_background(), subject)

    def make_pan(self) -> MovingScene:
        """The camera turns from the background to a near subject."""
        times_s = _make_times(1.5)
        shift_x = np.cos(np.linspace(0, np.pi, len(times_s))) * 0.45 + 0.45
        depth = Curve.make_constant(self.rng.uniform(0.25, 0.7))
        subject = replace(self.subject, normalised_dioptres=depth, size=(0.8, 0.8))
        return _make_scene(1.5, self._make_background(), subject, shift_x=Curve(times_s, shift_x))

    def make_occlusion(self, min_duration_s: float, max_duration_s: float) -> MovingScene:
        """A near object overlaps the default window for a time within these bounds."""
        duration_s, width = self.rng.uniform(min_duration_s, max_duration_s), 1.5
        speed = (width + DEFAULT_WINDOW.width) / duration_s
        # It also has to cross the rest of the image, outside the window.
        travel = width + 1.2
        centre_x = 0.5 + self.rng.choice([-1, 1]) * np.array([-travel, travel]) / 2
        occluder = replace(
            self._make_background(),
            normalised_dioptres=Curve.make_constant(self.rng.uniform(0.65, 0.95)),
            centre_x=Curve([LEAD_IN_S, LEAD_IN_S + travel / speed], centre_x),
            size=(width, 2.0),
            is_transient=True,
        )
        depth = Curve.make_constant(self.rng.uniform(0.03, 0.4))
        subject = replace(self.subject, normalised_dioptres=depth)
        return _make_scene(travel / speed, subject, occluder)

    def make_shake(self) -> MovingScene:
        return _make_scene(3.0, self.subject, **self._make_shake(3.0))

    def make_flicker(self) -> MovingScene:
        """The mains frequency is slightly off nominal, so the bands roll."""
        flicker_hz = self.rng.choice([100.0, 120.0]) + self.rng.uniform(-0.4, 0.4)
        depth = self.rng.uniform(0.2, 0.6)
        return _make_scene(2.0, self.subject, flicker_hz=flicker_hz, flicker_depth=depth)

    def make_exposure_change(self) -> MovingScene:
        """Two steps of illumination, each of which automatic exposure corrects in 0.4 s."""
        factor = self.rng.uniform(1.5, 3) ** self.rng.choice([-1, 1])
        times_s = LEAD_IN_S + np.array([0, 0.001, 0.2, 0.6, 1.2, 1.201, 1.4, 1.8])
        brightness = Curve(times_s, factor ** np.array([0, 1, 1, 0, 0, -1, -1, 0.0]))
        return _make_scene(1.8, self.subject, brightness=brightness)

    def make_drift(self) -> MovingScene:
        """Infinity drifts by 2 dioptres, compressed from minutes into 4 s."""
        drift = -2 / self.macro_dioptres
        depth = Curve.make_constant(self.rng.uniform(-drift, 0.9))
        subject = replace(self.subject, normalised_dioptres=depth)
        return _make_scene(4.0, subject, infinity_drift=_make_ramp(4.0, 0, drift))

    def make_horizontal_texture(self) -> MovingScene:
        """Horizontal bars, which give no phase signal, drift by 30% of the range in 3.2 s."""
        size = self.subject.radiance.shape[1], self.subject.radiance.shape[0]
        bars = textures.make_stripes(self.rng, size, np.pi / 2, self.rng.uniform(20, 80), False)
        start = self.rng.uniform(0.05, 0.65)
        ends = self.rng.permutation([start, start + 0.3])
        subject = replace(self.subject, radiance=bars, normalised_dioptres=_make_ramp(3.2, *ends))
        return _make_scene(3.2, subject)

    def _move_in_depth(self, times_s: Floats, distances_m: Floats) -> MovingLayer:
        reference_m = np.sqrt(distances_m.min() * distances_m.max())
        return replace(
            self.subject,
            normalised_dioptres=Curve(times_s, 1 / distances_m / self.macro_dioptres),
            magnification=Curve(times_s, reference_m / distances_m),
        )

    def _make_background(self) -> MovingLayer:
        scene = procedural_scene(int(self.rng.integers(2**40, 2**41)), "objects", 1, TEXTURE_REGION)
        depth = Curve.make_constant(0.1 / self.macro_dioptres)
        return replace(_make_still_layer(scene), normalised_dioptres=depth, colour=(0.75, 1.15))

    def _make_shake(self, duration_s: float) -> dict[str, Curve]:
        """Return a 1/f spectrum from 0.5 to 10 Hz on each axis, faded in and out over 0.2 s."""
        times_s, frequencies_hz = _make_times(duration_s), np.geomspace(0.5, 10, 8)
        fade = np.clip(np.minimum(times_s - times_s[0], times_s[-1] - times_s) / 0.2, 0, 1)
        curves = {}
        for name in ("shift_x", "shift_y"):
            cycles = times_s[:, None] * frequencies_hz + self.rng.uniform(size=len(frequencies_hz))
            shift = np.sin(2 * np.pi * cycles) @ (1 / frequencies_hz)
            curves[name] = Curve(times_s, shift * fade * SHAKE_RMS / shift.std())
        return curves


_SCENARIOS: dict[str, Callable[[_ScenarioBuilder], MovingScene]] = {
    "walk-in": lambda builder: builder.make_walk(*WALK_DISTANCES_M),
    "walk-out": lambda builder: builder.make_walk(*WALK_DISTANCES_M[::-1]),
    "hand-held": _ScenarioBuilder.make_hand_held,
    "crossing": _ScenarioBuilder.make_crossing,
    "pan": _ScenarioBuilder.make_pan,
    "passer-by": lambda builder: builder.make_occlusion(0.5, 1.5),
    "occluder": lambda builder: builder.make_occlusion(0.1, MAX_OCCLUSION_S),
    "shake": _ScenarioBuilder.make_shake,
    "flicker": _ScenarioBuilder.make_flicker,
    "exposure": _ScenarioBuilder.make_exposure_change,
    "drift": _ScenarioBuilder.make_drift,
    "horizontal-texture": _ScenarioBuilder.make_horizontal_texture,
}


def make_scenario(
    name: str, module: Module, seed: int = 0, source: Scene | None = None, is_looped: bool = False
) -> MovingScene:
    """Return the scenario `name`, one of `SCENARIO_NAMES`. Raises `InputError` for any other.

    The nearest layer of `source` gives the subject's texture and, where the scenario does not set
    one, its depth. `source` defaults to a procedural scene in good illumination.
    """
    if name not in _SCENARIOS:
        raise InputError(f"there is no scenario '{name}'", f"use one of {', '.join(_SCENARIOS)}")
    covers = source.covers if source else FULL_FRAME
    source = source or procedural_scene(seed, "objects", DAYLIGHT_ELECTRONS / 2, TEXTURE_REGION)
    rng = np.random.default_rng([seed, 8])
    scene = _SCENARIOS[name](
        _ScenarioBuilder(_make_still_layer(source), module.macro_dioptres, rng)
    )
    return replace(scene, electrons=source.electrons, covers=covers, is_looped=is_looped)


def _make_still_layer(scene: Scene) -> MovingLayer:
    layer = scene.layers[-1]
    return MovingLayer(
        layer.radiance,
        (scene.covers.width, scene.covers.height),
        Curve.make_constant(float(np.median(layer.normalised_dioptres))),
        colour=(1.25, 0.7),
    )


def _make_times(duration_s: float) -> Floats:
    return LEAD_IN_S + np.linspace(0, duration_s, round(duration_s / CURVE_STEP_S) + 1)


def _make_ramp(duration_s: float, start: float, end: float) -> Curve:
    return Curve([LEAD_IN_S, LEAD_IN_S + duration_s], [start, end])


def _make_scene(motion_s: float, *layers: MovingLayer, **fields: Any) -> MovingScene:
    end_s = LEAD_IN_S + motion_s
    return MovingScene(layers, (LEAD_IN_S, end_s), end_s + REST_S, **fields)
