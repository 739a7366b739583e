"""The fixed sets of cases. The test set is never trained or tuned on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.module import list_built_in_modules, load_module
from pdaf_hw.sim.procedural import sample_signal_level
from pdaf_hw.sim.scene import load_photograph_scene
from pdaf_offline.datasets.simulated_cases import FIRST_SEED, Case, make_module_case

CASES_PER_PHOTOGRAPH = 5
DCC_ERROR = 0.15
OFFSET_ERROR_UNITS = 2.5


@dataclass(frozen=True)
class CaseSpec:
    """What a worker process needs to build one case."""

    seed: int
    module: str
    photograph: Path | None = None
    is_calibrated: bool = True

    def make_rng(self, stream: int) -> np.random.Generator:
        """Return a generator that depends only on the seed and `stream`."""
        return np.random.default_rng([self.seed, 10 + stream])

    def make_case(self) -> Case:
        """Return the case. A user's module file keeps the PD sensitivity that it states."""
        is_built_in = self.module.lower() in list_built_in_modules()
        case = make_module_case(self.seed, load_module(self.module), None, is_built_in)
        if self.photograph is None:
            return case
        rng = self.make_rng(0)
        depth, electrons = rng.uniform(0.1, 0.9), sample_signal_level(rng)
        image, disparity = self.photograph / "im0.png", self.photograph / "disp0GT.pfm"
        scene = load_photograph_scene(image, disparity, depth, electrons, rng.uniform(0.05, 0.3))
        return replace(case, kind="photograph", scene=scene)

    def make_profile(self, case: Case) -> Profile:
        """Return the nominal profile, or one with a factory calibration's errors."""
        if not self.is_calibrated:
            return Profile.nominal(case.module)
        rng = self.make_rng(1)
        codes_per_unit = abs(case.instance.macro_code - case.instance.infinity_code) / 540
        offset = rng.normal(0, OFFSET_ERROR_UNITS) * codes_per_unit
        return case.make_profile(rng.uniform(1 - DCC_ERROR, 1 + DCC_ERROR), offset)


def make_case_specs(
    split: str,
    scene_count: int,
    module: str,
    photographs: Path | None = None,
    is_calibrated: bool = True,
) -> list[CaseSpec]:
    """Return `scene_count` procedural cases, then several for each Middlebury-style directory."""
    load_module(module)
    first_seed = FIRST_SEED[split]
    specs = [CaseSpec(first_seed + n, module, None, is_calibrated) for n in range(scene_count)]
    if photographs:
        directories = sorted(path.parent for path in photographs.glob("*/im0.png"))
        if not directories:
            raise InputError(f"{photographs} has no directories with im0.png and disp0GT.pfm")
        specs += [
            CaseSpec(first_seed + 1_000_000 + index, module, directory, is_calibrated)
            for index, directory in enumerate(directories * CASES_PER_PHOTOGRAPH)
        ]
    return specs
