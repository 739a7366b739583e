import json

import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from pdaf_models.errors import ModelInputError
from pdaf_models.onnx_actor import SHIPPED_ACTORS_DIRECTORY, OnnxActor
from pdaf_models.policies.actor import INPUTS, OUTPUTS


def load_actor(path):
    return OnnxActor(path, "actor", INPUTS, OUTPUTS)


def edit_model(tmp_path, change):
    model = onnx.load(SHIPPED_ACTORS_DIRECTORY / "actor.onnx")
    metadata = json.loads(model.metadata_props[0].value)
    change(model, metadata)
    model.metadata_props[0].value = json.dumps(metadata)
    onnx.save(model, tmp_path / "edited.onnx")
    return tmp_path / "edited.onnx"


def corrupt_weights(model, _metadata):
    for weights in model.graph.initializer:
        if weights.data_type == onnx.TensorProto.FLOAT:
            weights.raw_data = b"\xff" * len(weights.raw_data)


def flip_one_weight(model, _metadata):
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes([weights.raw_data[0] ^ 1]) + weights.raw_data[1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, metadata: metadata.update(format=2), "format 2"),
        (lambda _, metadata: metadata["inputs"].reverse(), "other inputs"),
        (lambda _, metadata: metadata.update(kind="paper"), "for the controller 'paper'"),
        (corrupt_weights, "damaged"),
        (flip_one_weight, "damaged"),
    ],
)
def test_a_mismatched_model_is_refused(tmp_path, change, message):
    with pytest.raises(ModelInputError, match=message):
        load_actor(edit_model(tmp_path, change))


@pytest.mark.parametrize("length", [0, 10, 100_000])
def test_a_truncated_file_is_refused(tmp_path, length):
    (tmp_path / "cut.onnx").write_bytes(
        (SHIPPED_ACTORS_DIRECTORY / "actor.onnx").read_bytes()[:length]
    )
    with pytest.raises(ModelInputError, match="damaged"):
        load_actor(tmp_path / "cut.onnx")


def set_doc_string(model, _metadata):
    model.doc_string = "Tuned for the doorbell"


def test_an_edited_doc_string_is_accepted_unless_the_weights_are_wrong(tmp_path):
    assert load_actor(edit_model(tmp_path, set_doc_string)).is_self_test_passed()

    def zero_largest_weights(model, metadata):
        set_doc_string(model, metadata)
        weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        weights.raw_data = bytes(len(weights.raw_data))

    with pytest.raises(ModelInputError, match="self-test"):
        load_actor(edit_model(tmp_path, zero_largest_weights))


@pytest.mark.parametrize("is_released", [False, True])
def test_a_quantised_actor_is_accepted(tmp_path, request, is_released):
    directory = SHIPPED_ACTORS_DIRECTORY
    if is_released:
        directory = request.getfixturevalue("shared_data") / "released-a8b3040"
    (tmp_path / "actor.onnx").write_bytes((directory / "actor.onnx").read_bytes())
    quantize_dynamic(tmp_path / "actor.onnx", tmp_path / "int8.onnx", weight_type=QuantType.QInt8)
    assert (tmp_path / "int8.onnx").stat().st_size < (tmp_path / "actor.onnx").stat().st_size / 2
    assert load_actor(tmp_path / "int8.onnx").is_self_test_passed()
