import gc
import weakref

import pytest

from pdaf_hw.module import load_module
from pdaf_hw.sim.rig import SimRig
from pdaf_hw.sim.scenarios import make_scenario


@pytest.mark.parametrize("scenario", [None, "walk-in"])
def test_a_closed_rig_frees_its_planes_without_garbage_collection(scenario):
    module = load_module("chan2019")
    gc.disable()
    try:
        with SimRig(module, scenario and make_scenario(scenario, module)) as rig:
            rig.camera.capture().close()
            optics = weakref.ref(rig.camera.optics)
        del rig
        assert optics() is None
    finally:
        gc.enable()
