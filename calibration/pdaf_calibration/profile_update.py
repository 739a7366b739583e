"""Choosing the profile that a calibration starts from, so that no measurement is lost."""

from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from pdaf_calibration.procedure import FIELDS_OF_STEP, get_supported_steps
from pdaf_calibration.profile import Profile
from pdaf_hw.errors import InputError
from pdaf_hw.module import Module


def load_base_profile(
    module: Module,
    nominal: Profile,
    steps: Collection[str],
    output_path: Path,
    base_path: Path | None,
    *,
    serial_number: str | None,
    station: str | None,
    is_simulated: bool | None,
) -> Profile:
    """Return the profile that `steps` will update, with this run's serial number, station and date.

    It is the one at `base_path`; or else, for a partial run, the one at `output_path`; or else
    `nominal`. `is_simulated` is None if unknown. Raises `InputError` if replacing `output_path`
    would lose another module's profile, or measurements that `steps` do not repeat.
    """
    omitted_steps = [step for step in get_supported_steps(module) if step not in steps]
    base = Profile.load(base_path, module) if base_path else nominal
    if output_path.exists() and output_path.stat().st_size:
        try:
            previous = Profile.load(output_path, module)
        except InputError as error:
            raise InputError(
                f"{error.message}, and would be lost", "choose another --out"
            ) from None
        if omitted_steps and not base_path:
            base = previous
        _require_same_source(
            previous, output_path, serial_number or base.serial_number, is_simulated
        )
        # A gain balance from a sweep is no loss: only the flat step measures gain maps.
        is_balance_only = previous.date is not None and "flat" not in previous.steps
        kept_steps = [step for step in omitted_steps if step != "flat" or not is_balance_only]
        for name in (name for step in kept_steps for name in FIELDS_OF_STEP[step]):
            if getattr(previous, name) not in (getattr(nominal, name), getattr(base, name)):
                raise InputError(
                    f"{output_path} holds a measured {name}, which {base_path} would replace",
                    "leave out --profile, or choose another --out",
                )
    if omitted_steps and base.simulated is not None:
        # The result also holds the base's measurements.
        is_simulated = base.simulated or bool(is_simulated)
    identity = {
        "serial_number": serial_number or base.serial_number,
        "station": station,
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "simulated": is_simulated,
    }
    return base.model_copy(update=identity)


def _require_same_source(
    previous: Profile, path: Path, serial_number: str | None, is_simulated: bool | None
) -> None:
    if previous.serial_number not in (None, serial_number):
        raise InputError(
            f"{path} is the profile of serial number '{previous.serial_number}', and would be lost",
            "choose another --out, or give that --serial to calibrate it again",
        )
    if is_simulated and previous.simulated is False:
        raise InputError(
            f"{path} was measured on a real module, and would be lost", "choose another --out"
        )
