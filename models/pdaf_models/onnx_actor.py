"""Validates an exported recurrent model, and runs it one frame at a time."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from pdaf_models.errors import ModelInputError

SHIPPED_ACTORS_DIRECTORY = Path(__file__).with_name("actors")
METADATA_KEY = "pdaf"
CHECKSUM_KEY = "pdaf_crc32"
SIZE_KEY = "pdaf_size"
CHECKSUM_BYTES = 8
SELF_TEST_TOLERANCE, SELF_TEST_RELATIVE_TOLERANCE = 3.0, 0.15
"""Wide enough for 8-bit quantisation."""
FORMAT = 1
MAX_MODEL_BYTES = 64 << 20

RecurrentState = Annotated[
    np.ndarray,
    PlainValidator(lambda values: np.array(values, np.float32)),
    PlainSerializer(lambda array: array.tolist()),
]


def compute_checksum(body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(body)


class OnnxActor:
    """A graph from `observation` and `state` to `action` and `next_state`.

    Raises `ModelInputError` unless the file is intact and has the given `kind` and ports.
    """

    def __init__(self, path: Path, kind: str, inputs: Sequence[str], outputs: Sequence[str]):
        import onnxruntime

        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ModelInputError(
                f"{path} is over the limit of {MAX_MODEL_BYTES >> 20} MiB for an actor"
            )
        content = path.read_bytes()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        try:
            session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelInputError(f"{path} is not an ONNX model, or is damaged") from error
        self.metadata = _parse_metadata(path, session.get_modelmeta().custom_metadata_map)
        if self.metadata.get("kind") != kind:
            raise ModelInputError(
                f"{path} is for the controller '{self.metadata.get('kind')}', not '{kind}'"
            )
        shapes = {port.name: port.shape for port in session.get_inputs() + session.get_outputs()}
        state_shape = shapes.get("state") or [0]
        ports = {"observation": [1, len(inputs)], "action": [1, len(outputs)]}
        if (
            (self.metadata.get("inputs"), self.metadata.get("outputs")) != ([*inputs], [*outputs])
            or shapes != ports | {"state": state_shape, "next_state": state_shape}
            or not all(isinstance(size, int) for size in state_shape)
        ):
            raise ModelInputError(
                f"{path} has other inputs or outputs than this version's; retrain it"
            )
        is_original = compute_checksum(content[:-CHECKSUM_BYTES]) == content[-CHECKSUM_BYTES:]
        if not (is_original or _is_written_by_other_tool(session.get_modelmeta(), len(content))):
            raise ModelInputError(f"{path} is damaged: it does not match its checksum")

        # Buffers are bound once: passing arrays in and out costs as much as a small model.
        buffers = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        self._observation, self._action = buffers["observation"][0], buffers["action"][0]
        self._state, self._next_state = buffers["state"], buffers["next_state"]
        self._session, self._binding = session, session.io_binding()
        for name, buffer in buffers.items():
            is_input = name in ("observation", "state")
            bind = self._binding.bind_input if is_input else self._binding.bind_output
            bind(name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        if not (is_original or self.is_self_test_passed()):
            raise ModelInputError(f"{path} is damaged: its outputs fail its self-test")

    def step(
        self, observation: Sequence[float], state: RecurrentState | None
    ) -> tuple[list[float], RecurrentState]:
        """Return the action and the next state. `state` is None on the first frame."""
        self._observation[:] = observation
        self._state[...] = 0 if state is None else state
        self._session.run_with_iobinding(self._binding)
        return self._action.tolist(), self._next_state.copy()

    def is_self_test_passed(self) -> bool:
        """Return whether the stored samples give their actions; without any, finite ones."""
        state = None
        try:
            for sample in self.metadata.get("self_test") or [{"observation": 1.0}]:
                action, state = self.step(sample["observation"], state)
                expected = sample.get("action", action)
                tolerances = SELF_TEST_RELATIVE_TOLERANCE, SELF_TEST_TOLERANCE
                if not (np.isfinite(action).all() and np.allclose(action, expected, *tolerances)):
                    return False
        except (KeyError, TypeError, ValueError):
            return False
        return True


def _is_written_by_other_tool(description: Any, size: int) -> bool:
    """Distinguish an edit, which changes the file's size, from corruption, which does not."""
    entries = description.custom_metadata_map
    if SIZE_KEY in entries:
        return bool(entries[SIZE_KEY].lstrip("0") != str(size))
    is_edited = description.producer_name != "pytorch" or description.description
    return CHECKSUM_KEY not in entries or bool(is_edited)


def _parse_metadata(path: Path, entries: dict[str, str]) -> dict[str, Any]:
    try:
        metadata = dict(json.loads(entries[METADATA_KEY]))
    except (KeyError, TypeError, ValueError):
        raise ModelInputError(
            f"{path} is not a pdaf actor; make one with pdaf-offline train"
        ) from None
    if metadata.get("format") != FORMAT:
        raise ModelInputError(
            f"{path} has actor format {metadata.get('format')}; this version reads {FORMAT}"
        )
    return metadata
