"""Writes a trained network as an ONNX file that the runtime can validate."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch

from pdaf_hw.storage.atomic_write import write_atomically
from pdaf_models.onnx_actor import (
    CHECKSUM_BYTES,
    CHECKSUM_KEY,
    FORMAT,
    METADATA_KEY,
    SIZE_KEY,
    OnnxActor,
    compute_checksum,
)

OPSET, IR_VERSION = 18, 8
"""The oldest supported onnxruntime loads these."""
SIZE_DIGITS = 10
FIXED_WEIGHTS = ("views.weight", "candidates.weight")
"""These layers take lens positions, which 8 bits cannot resolve."""


def export_actor(
    network: torch.nn.Module,
    state_size: int,
    path: Path,
    kind: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    recipe: Mapping[str, object],
    sample_observations: torch.Tensor | None = None,
    traced_network: torch.nn.Module | None = None,
) -> None:
    """Write `network`, which maps (observation, state) to (action, next state), to `path`.

    Its actions for `sample_observations`, [frame, input], are stored as a self-test.
    `traced_network` is an equivalent that is faster to run, and is exported in its place.
    """
    example = torch.ones(1, len(inputs)), torch.zeros(1, state_size)
    for logger_name in "torch.onnx", "onnx_ir":
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            (traced_network or network).eval(),
            example,
            input_names=["observation", "state"],
            output_names=["action", "next_state"],
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    model = program.model_proto
    model.ir_version = IR_VERSION
    _remove_debug_metadata(model.graph)
    _protect_from_quantisation(model.graph)
    self_test, state = [], example[1]
    for row in example[0] if sample_observations is None else sample_observations:
        action, state = network(row[None], state)
        self_test.append({"observation": row.tolist(), "action": action[0].tolist()})
    metadata = {
        "format": FORMAT,
        "kind": kind,
        "inputs": inputs,
        "outputs": outputs,
        "recipe": recipe,
        "self_test": self_test,
    }

    def serialise_model(size: int) -> bytes:
        # The last entry's value ends the file, so the checksum can replace it.
        entries = {METADATA_KEY: json.dumps(metadata), SIZE_KEY: str(size).zfill(SIZE_DIGITS)}
        onnx.helper.set_model_props(model, entries | {CHECKSUM_KEY: "0" * CHECKSUM_BYTES})
        return bytes(model.SerializeToString())

    body = serialise_model(len(serialise_model(0)))[:-CHECKSUM_BYTES]
    write_atomically(path, body + compute_checksum(body))
    if not OnnxActor(path, kind, inputs, outputs).is_self_test_passed():
        raise RuntimeError(f"{path} does not give the actions of the network that was exported")


def _remove_debug_metadata(graph: onnx.GraphProto) -> None:
    """Remove the stack traces, which hold the paths of the machine that exported the model."""
    for item in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _remove_debug_metadata(attribute.g)


def _protect_from_quantisation(graph: onnx.GraphProto) -> None:
    """Route `FIXED_WEIGHTS` through identity nodes, which quantisers skip and runtimes remove."""
    for name in FIXED_WEIGHTS:
        for node in [node for node in graph.node if name in node.input]:
            node.input[list(node.input).index(name)] = f"{name}.fixed"
            graph.node.insert(0, onnx.helper.make_node("Identity", [name], [f"{name}.fixed"]))
