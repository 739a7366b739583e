"""Simulated cases: a scene, a module instance and its calibration, all drawn from one seed.

Training, validation and test cases take their seeds from disjoint ranges.
"""

from dataclasses import dataclass, replace

import numpy as np

from pdaf_calibration.profile import Profile
from pdaf_hw.layout import Layout
from pdaf_hw.module import Module, load_module
from pdaf_hw.sensor.raw_buffer import get_pd_lattices
from pdaf_hw.sim.physics.module_instance import ModuleInstance
from pdaf_hw.sim.physics.on_chip_pdaf import get_counts_per_px, get_on_chip_layout
from pdaf_hw.sim.physics.optics import compute_crosstalk, get_blur_px_per_travel
from pdaf_hw.sim.procedural import IMAGE_SIZE, get_scene_kind, procedural_scene
from pdaf_hw.sim.scene import Scene, resize_plane
from pdaf_hw.window import DEFAULT_WINDOW, Window

FIRST_SEED = {"training": 0, "validation": 10_000_000, "test": 20_000_000}
AROUND_WINDOW = Window(0.23, 0.31, 0.54, 0.38)
"""The region of the image that can blur into the default window."""
SENSITIVITY_RANGE_COLUMNS = (1.0, 2.5)
"""The PD shift from infinity to macro, in columns of a `REFERENCE_COLUMN_COUNT` wide image."""
REFERENCE_COLUMN_COUNT = 410


@dataclass(frozen=True)
class Case:
    seed: int
    kind: str
    module: Module
    instance: ModuleInstance
    scene: Scene
    window: Window = DEFAULT_WINDOW

    def make_profile(self, dcc_error: float = 1.0, offset_error_codes: float = 0.0) -> Profile:
        """Return the profile that calibration would give, with the stated errors added.

        It has no gain maps and no list of dead pixels, so those defects remain in the frames.
        """
        module, instance = self.module, self.instance
        layout = module.layout or get_on_chip_layout(module)
        travel = instance.macro_code - instance.infinity_code
        sensitivity = (
            1
            - 2
            * compute_crosstalk(module, instance, get_pd_lattices(layout, self.window)[0]).mean()
        )
        px_per_code = (
            get_blur_px_per_travel(module, instance) * instance.separation * sensitivity / travel
        )
        per_px = get_counts_per_px(module) if module.grid else layout.pairs / layout.tile[0]
        shift_per_code = float(px_per_code * per_px)
        offset_codes = instance.pd_focus_error * travel + offset_error_codes
        measured = {
            "infinity_code": instance.infinity_code,
            "macro_code": instance.macro_code,
            "dcc": ((-dcc_error / shift_per_code,),),
            "dcc_measured": True,
            "phase_offset": ((offset_codes * shift_per_code,),),
            "frame_delay": instance.frame_delay,
            "hysteresis_codes": instance.hysteresis_codes,
            "settle_ms": instance.settle_ms,
            "lens_latency_ms": instance.command_latency_ms,
        }
        return Profile.nominal(module).model_copy(update=measured)


def make_module_case(
    seed: int, module: Module, kind: str | None = None, is_sensitivity_random: bool = True
) -> Case:
    """Return a random instance of `module`, on a random scene."""
    scene = procedural_scene(seed, kind, covers=AROUND_WINDOW)
    instance = ModuleInstance.make_random(module, seed)
    columns = np.random.default_rng([seed, 7]).uniform(*SENSITIVITY_RANGE_COLUMNS)
    if is_sensitivity_random:
        module = _set_sensitivity(module, instance, columns)
    return Case(seed, kind or get_scene_kind(seed), module, instance, scene)


def _set_sensitivity(module: Module, instance: ModuleInstance, columns: float) -> Module:
    """Return `module` with the DCC at which `instance` shifts by `columns` over its range."""
    if not (module.layout and module.dcc):
        return module
    shift_px = abs(get_blur_px_per_travel(module, instance)) * instance.separation
    factor = shift_px / (columns * module.sensor[0] / REFERENCE_COLUMN_COUNT)
    return module.model_copy(update={"dcc": module.dcc * float(factor)})


def make_varied_case(seed: int, kind: str | None = None) -> Case:
    """Return a case with a random layout, optics and window, to train one actor for all modules."""
    rng = np.random.default_rng([seed, 4])
    case = make_module_case(seed, _make_random_module(rng), kind)
    if rng.uniform() < 0.25:  # some sensors are more sensitive than the usual range
        module = _set_sensitivity(case.module, case.instance, rng.uniform(2.5, 4.5))
        case = replace(case, module=module)
    if rng.uniform() < 0.3:
        instance = replace(
            case.instance, separation=rng.uniform(0.3, 0.8), gain_mismatch=rng.uniform(0, 0.4)
        )
        case = replace(case, instance=instance)
    if rng.uniform() < 0.3:
        case = replace(case, instance=replace(case.instance, hot_pixel_fraction=0.0))
    if rng.uniform() < 0.25:
        width, height = np.array([0.5, 1 / 3]) * rng.uniform(0.3, 1, 2)
        case = replace(case, window=Window(0.5 - width / 2, 0.5 - height / 2, width, height))
    if rng.uniform() < (0.6 if kind == "cluttered" else 0.25):
        case = replace(case, scene=_make_magnified_scene(seed, kind, rng.uniform(1.3, 3.5)))
    if rng.uniform() < 0.03:
        layers = tuple(
            replace(layer, radiance=layer.radiance * 0 + 1) for layer in case.scene.layers
        )
        case = replace(case, kind="blank", scene=replace(case.scene, layers=layers))
    return case


def reduce_resolution(case: Case, factor: float) -> Case:
    """Return `case` with 1 / `factor` of the resolution of a procedural scene."""
    width, height = np.multiply(IMAGE_SIZE, (AROUND_WINDOW.width, AROUND_WINDOW.height)) / factor
    layers = tuple(
        replace(layer, radiance=resize_plane(layer.radiance, (round(width), round(height))))
        for layer in case.scene.layers
    )
    return replace(case, scene=replace(case.scene, layers=layers))


def _make_magnified_scene(seed: int, kind: str | None, zoom: float) -> Scene:
    """Return a scene with less fine detail, as through a softer lens."""
    region = Window(0, 0, AROUND_WINDOW.width / zoom, AROUND_WINDOW.height / zoom)
    return replace(procedural_scene(seed, kind, covers=region), covers=AROUND_WINDOW)


def _make_random_module(rng: np.random.Generator) -> Module:
    probabilities = {
        "chan2019": 0.52,
        "other": 0.16,
        "ov13855": 0.04,
        "imx258": 0.04,
        "dual-pixel": 0.1,
    }
    probabilities |= {"imx708": 0.1, "imx519": 0.04}
    name = rng.choice(list(probabilities), p=list(probabilities.values()))
    module = load_module("chan2019" if name == "other" else name)
    assert module.dcc
    if name == "other":
        width, height = (int(side) for side in rng.choice([8, 16, 16, 32], 2))
        height = max(height, 16)
        offset_y, second_offset_y = rng.choice([0, 1, 2, 4]) * np.array([1, rng.choice([1, -1])])
        left = ((0, 0), (width // 2, height // 2))
        right = ((0, int(offset_y)), (width // 2, height // 2 + int(second_offset_y)))
        layout = Layout(sensor=module.sensor, tile=(width, height), left=left, right=right)
        module = module.model_copy(update={"layout": layout, "dcc": module.dcc * width / 16})
    return module
