"""The optimisation loop that the actor and the tracker share."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from torch import Tensor, nn

from pdaf_offline.training.checkpoint import Checkpoint
from pdaf_offline.training.muon import Muon
from pdaf_service.cli.runner import get_stderr_console

LossFunction = Callable[[], dict[str, Tensor]]
"""Samples a batch, and returns its `loss` and other scalars to log."""
LOG_INTERVAL_ITERATIONS = 100
STUDENT_DEGREES = 4
GRAPH_WARM_UP_COUNT = 3


@dataclass(frozen=True)
class Stage:
    name: str
    iteration_count: int
    learning_rate: float
    loss_functions: Sequence[LossFunction]
    """Used in turn."""


def compute_student_loss(error: Tensor, log_scale: Tensor) -> Tensor:
    """Return the negative log-likelihood of `error`, whose tails are heavier than a Gaussian's."""
    normalised = error * (-log_scale).exp()
    return log_scale + (STUDENT_DEGREES + 1) / 2 * torch.log1p(normalised**2 / STUDENT_DEGREES)


def _make_backward_pass(
    loss_function: LossFunction, parameters: list[nn.Parameter]
) -> LossFunction:
    """Return a function that also sets the gradients. On CUDA it replays one captured graph."""

    def run_backward() -> dict[str, Tensor]:
        metrics = loss_function()
        gradients = torch.autograd.grad(metrics["loss"], parameters, materialize_grads=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            assert parameter.grad is not None
            parameter.grad.copy_(gradient)
        return {name: value.detach() for name, value in metrics.items()}

    if not parameters[0].is_cuda:
        return run_backward
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(GRAPH_WARM_UP_COUNT):
            run_backward()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = run_backward()

    def replay_graph() -> dict[str, Tensor]:
        graph.replay()
        return captured

    return replay_graph


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Saturated gates otherwise slow every product. The flag affects all of the thread's floats."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@_flush_denormals()
def optimise_network(
    network: nn.Module,
    matrices: list[Tensor],
    stages: Sequence[Stage],
    settings: Mapping[str, Any],
    checkpoint_path: Path,
) -> None:
    """Train `network` in place, and append its losses to the `.jsonl` beside `checkpoint_path`.

    Muon steps `matrices`, and Adam the other weights. `settings` has `seed` and `weight_decay`.
    """
    parameters = [weights for weights in network.parameters() if weights.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    others = [weights for weights in parameters if weights not in set(matrices)]
    optimisers = {
        "muon": Muon(matrices, settings["weight_decay"]),
        "adam": torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0, fused=True),
    }
    checkpoint = Checkpoint(checkpoint_path, settings, {"network": network, **optimisers})
    completed_count, first = checkpoint.resume(), 0
    total_count = sum(stage.iteration_count for stage in stages)
    for stage in stages:
        passes = [_make_backward_pass(function, parameters) for function in stage.loss_functions]
        iterations = range(max(completed_count, first), first + stage.iteration_count)
        history: dict[str, list[Tensor]] = {}
        for iteration in track(iterations, stage.name, console=get_stderr_console()):
            # Seeded by iteration, so that a resumed run equals an uninterrupted one.
            torch.manual_seed(settings["seed"] * 10**7 + iteration)
            for name, value in passes[iteration % len(passes)]().items():
                history.setdefault(name, []).append(value.clone())
            progress = (iteration - first) / stage.iteration_count
            if torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                for optimiser in optimisers.values():
                    schedule = min(0.02 + progress * 30, 1.02 - progress)
                    optimiser.param_groups[0]["lr"] = stage.learning_rate * schedule
                    optimiser.step()
            if (iteration + 1) % LOG_INTERVAL_ITERATIONS == 0 or iteration + 1 == iterations.stop:
                means = {
                    name: float(torch.stack(values).mean()) for name, values in history.items()
                }
                with checkpoint_path.with_suffix(".jsonl").open("a") as log:
                    row = {"stage": stage.name, "iteration": iteration + 1} | means
                    print(json.dumps(row), file=log)
                history = {}
            checkpoint.save_if_due(iteration + 1, total_count)
        first += stage.iteration_count
