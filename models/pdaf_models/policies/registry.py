"""The controllers that users select by name."""

from pathlib import Path
from typing import Any

from pdaf_models.errors import ModelInputError
from pdaf_models.policies.actor import ActorPolicy
from pdaf_models.policies.base import Policy
from pdaf_models.policies.contrast_search import ContrastPolicy
from pdaf_models.policies.kalman import KalmanPolicy
from pdaf_models.policies.libcamera import PRESETS, LibcameraPolicy
from pdaf_models.policies.step_and_settle import BayesPolicy, LinearPolicy, PaperPolicy
from pdaf_models.tuning import FocusTuning

CONTROLLERS = ("actor", "paper", "bayes", "linear", "kalman", *PRESETS, "contrast")
MODEL_CONTROLLERS = ("actor", "paper")
"""Those that take an ONNX model."""


def make_policy(
    name: str,
    units_per_dioptre: float,
    model: Path | None = None,
    tuning: FocusTuning | None = None,
) -> Policy[Any]:
    """Return the policy `name`, with the shipped model unless `model` is given.

    Raises `ModelInputError` for an unknown name, or a model that the policy cannot run.
    """
    name, tuning = name.lower(), tuning or FocusTuning()
    if name not in CONTROLLERS:
        raise ModelInputError(f"no controller '{name}'; use one of {', '.join(CONTROLLERS)}")
    if model and name not in MODEL_CONTROLLERS:
        raise ModelInputError(
            f"the controller '{name}' takes no model; {' and '.join(MODEL_CONTROLLERS)} do"
        )
    if name in PRESETS:
        return LibcameraPolicy(PRESETS[name], units_per_dioptre)
    match name:
        case "actor":
            return ActorPolicy(tuning, model)
        case "paper":
            return PaperPolicy(model)
        case "bayes":
            return BayesPolicy()
        case "kalman":
            return KalmanPolicy(tuning)
        case "linear":
            return LinearPolicy()
        case _:
            return ContrastPolicy(tuning.search)
