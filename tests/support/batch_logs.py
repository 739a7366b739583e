"""Calibration records with chosen values."""

from pdaf_calibration.batch.records import append_record
from pdaf_calibration.procedure import get_supported_steps
from pdaf_calibration.profile import Profile
from pdaf_calibration.reporting.checks import Checklist, Limit
from pdaf_calibration.result import Calibration
from pdaf_hw.module import load_module

MODULE = load_module("chan2019")


def append_run(path, serial_number, dcc=-220.0, steps=(), minute=0):
    """Log a run whose only check is of `dcc`, with the limits -250 to -190."""
    checks = Checklist(limits={"dcc": Limit(min=-250, max=-190)})
    checks.evaluate_limit("dcc", dcc, f"{dcc} codes per column")
    identity = {"serial_number": serial_number, "date": f"2027-01-05T09:{minute:02}:00+01:00"}
    profile = Profile.nominal(MODULE).model_copy(update=identity)
    steps = get_supported_steps(MODULE, steps)
    omitted_steps = [step for step in get_supported_steps(MODULE) if step not in steps]
    append_record(path, Calibration(MODULE, profile, checks, steps, omitted_steps).to_json())
