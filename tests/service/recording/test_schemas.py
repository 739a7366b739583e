import base64
import dataclasses
import io
import itertools
import json

import jsonschema
import pytest
from mcap.reader import make_reader
from PIL import Image

from pdaf_models.observation import Contrast, Observation
from pdaf_service.controller import Decision
from pdaf_service.recording.mcap_io import RecordingReader
from pdaf_service.recording.messages import (
    MESSAGE_TYPES,
    ContrastMessage,
    DecisionMessage,
    ObservationMessage,
)
from pdaf_service.recording.schemas import build_schema

FORMAT_1_KEYS = {
    "": "index since frame needs observation decision start",
    "observation": "lens pending shift features paper_move contrast",
    "observation.contrast": "fine coarse broad calm even tiles clipped pixels brightness dark",
    "decision": "target state uncertainty_codes",
    "start": "mode limits target position aim commanded",
}


def assert_foxglove_reads(schema):
    """Foxglove's parser needs one plain type everywhere, and properties in every object."""
    assert schema["type"] in ("object", "array", "string", "number", "integer", "boolean")
    if schema["type"] == "array":
        assert schema["items"]["type"] != "array"
        assert_foxglove_reads(schema["items"])
    if schema["type"] == "object":
        for field in schema["properties"].values():
            assert_foxglove_reads(field)


@pytest.mark.parametrize(
    ("source", "message"),
    [(Observation, ObservationMessage), (Contrast, ContrastMessage), (Decision, DecisionMessage)],
)
def test_every_field_of_the_controllers_input_and_output_is_recorded(source, message):
    assert {field.name for field in dataclasses.fields(source)} == set(message.model_fields)


@pytest.mark.parametrize("path", FORMAT_1_KEYS)
def test_the_keys_of_format_1_remain_and_their_numbers_have_units(path):
    schema = build_schema("step")
    for key in filter(None, path.split(".")):
        schema = schema["properties"][key]
    assert set(FORMAT_1_KEYS[path].split()) <= set(schema["properties"])
    assert all(
        field["unit"] for field in schema["properties"].values() if field["type"] == "number"
    )


def test_the_file_is_indexed_and_every_message_matches_its_schema(recording):
    with recording.open("rb") as file:
        reader = make_reader(file)
        summary = reader.get_summary()
        assert summary.chunk_indexes
        assert {channel.topic for channel in summary.channels.values()} == set(MESSAGE_TYPES)
        validators = {}
        for schema in summary.schemas.values():
            assert_foxglove_reads(json.loads(schema.data))
            validators[schema.id] = jsonschema.Draft202012Validator(json.loads(schema.data))
        for schema, _, message in reader.iter_messages():
            validators[schema.id].validate(json.loads(message.data))


def test_every_state_change_has_a_time_a_window_a_reason_and_a_thumbnail(recording):
    entries = list(RecordingReader(recording))
    steps = [entry.content for entry in entries if entry.topic == "step"]
    changes = [
        step
        for previous, step in itertools.pairwise(steps)
        if previous["decision"]["state"] != step["decision"]["state"]
    ]
    assert len(changes) == 5
    assert all(step["decision"]["reason"] and step["timestamp_ns"] for step in changes)
    assert all(step["window"]["width"] == 0.5 for step in changes)
    thumbnails = [entry.content for entry in entries if entry.topic == "thumbnail"]
    assert len(thumbnails) > 8
    assert Image.open(io.BytesIO(base64.b64decode(thumbnails[0]["data"]))).size == (192, 108)
