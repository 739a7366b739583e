"""Reads a recording of any format as validated messages."""

from collections.abc import Iterator

from pydantic import ValidationError

from pdaf_hw.errors import InputError
from pdaf_models.observation import FEATURES
from pdaf_service.recording.mcap_io import Entry, RecordingReader
from pdaf_service.recording.messages import MESSAGE_TYPES, StepMessage


def read_messages(reader: RecordingReader) -> Iterator[Entry]:
    """Yield the entries, with each `content` as its topic's message; commands stay as JSON.

    Unknown topics are skipped. Raises `InputError` if a message is invalid.
    """
    for time_ns, topic, content in reader:
        if topic not in MESSAGE_TYPES:
            continue
        try:
            message = MESSAGE_TYPES[topic].model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, (topic, *error.errors()[0]["loc"])))
            raise InputError(f"{reader.path} is damaged: a message has a bad '{key}'") from None
        if isinstance(message, StepMessage):
            features = message.observation.features
            if features is not None and len(features) != len(FEATURES):
                raise InputError(
                    f"{reader.path} has {len(features)} phase features, expected {len(FEATURES)}",
                    "use the version of pdaf that recorded it",
                )
            if reader.format == 1:
                message.observation.time_s = time_ns / 1e9
        yield Entry(time_ns, topic, content if topic == "command" else message)
