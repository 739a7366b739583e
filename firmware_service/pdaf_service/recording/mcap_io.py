"""Recordings on disk: indexed MCAP, with one JSON message for each entry."""

import io
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic_core import to_json

from pdaf_hw.errors import InputError
from pdaf_service.recording.schemas import build_schema, get_schema_name

FORMAT = 2
READABLE_FORMATS = ("1", "2")
PROFILE = "pdaf"
CHUNK_BYTES = 16 << 10
"""Small, because a truncated file loses its last chunk."""
MAX_RECORD_BYTES = 16 << 20
MAX_RECORDING_BYTES = 1 << 30
MAGIC = b"\x89MCAP0\r\n"


class Entry(NamedTuple):
    time_ns: int
    topic: str
    content: Any
    """A JSON value or a message. For writing, also a function that builds one."""


class RecordingWriter:
    """Every chunk that reaches `file` can be read, even if `finish` never adds the index."""

    def __init__(self, file: IO[bytes]):
        from mcap.writer import CompressionType, Writer  # deferred: it delays the daemon's start

        self._writer = Writer(file, CHUNK_BYTES, CompressionType.NONE, enable_data_crcs=True)
        self._writer.start(PROFILE)
        self._writer.add_metadata(PROFILE, {"format": str(FORMAT)})
        self._channel_ids: dict[str, int] = {}

    def write_entries(self, entries: Iterable[Entry]) -> None:
        """Encode and append `entries`. Raises `OSError`."""
        for time_ns, topic, content in entries:
            if topic not in self._channel_ids:
                schema = to_json(build_schema(topic))
                schema_id = self._writer.register_schema(
                    get_schema_name(topic), "jsonschema", schema
                )
                self._channel_ids[topic] = self._writer.register_channel(topic, "json", schema_id)
            data = to_json(
                content() if callable(content) else content,
                by_alias=True,
                exclude_none=True,
                inf_nan_mode="strings",
                fallback=lambda numpy_scalar: numpy_scalar.item(),
            )
            self._writer.add_message(self._channel_ids[topic], time_ns, data, time_ns)

    def flush(self) -> None:
        """End the current chunk, and pass it to the operating system."""
        self._writer.flush()  # type: ignore[no-untyped-call]

    def finish(self) -> None:
        """Write the index and the footer."""
        self._writer.finish()  # type: ignore[no-untyped-call]


def encode_recording(entries: Iterable[Entry]) -> bytes:
    """Return a complete file that holds `entries`."""
    content = io.BytesIO()
    writer = RecordingWriter(content)
    writer.write_entries(entries)
    writer.finish()
    return content.getvalue()


class RecordingReader:
    """Iterates over the entries of a file. Raises `InputError` if it is damaged or no recording.

    After the iteration, `is_finished` is False if the file is truncated.
    """

    def __init__(self, path: Path):
        self.path = path
        self.format = 0
        self.is_finished = False
        self.fraction_read = 0.0

    def __iter__(self) -> Iterator[Entry]:
        from mcap.exceptions import McapError
        from mcap.records import Channel, Message, Metadata
        from mcap.stream_reader import StreamReader

        size = self.path.stat().st_size
        if size > MAX_RECORDING_BYTES:
            raise InputError(f"{self.path} is over the limit of {MAX_RECORDING_BYTES >> 30} GiB")
        topics: dict[int, str] = {}
        version = None
        with self.path.open("rb") as file:
            reader = StreamReader(file, validate_crcs=True, record_size_limit=MAX_RECORD_BYTES)
            try:
                for record in reader.records:
                    if isinstance(record, Metadata) and record.name == PROFILE:
                        version = record.metadata.get("format")
                        if version not in READABLE_FORMATS:
                            break
                        self.format = int(version)
                    elif isinstance(record, Channel):
                        topics[record.id] = record.topic
                    elif isinstance(record, Message):
                        if version is None:
                            break
                        content, self.fraction_read = json.loads(record.data), file.tell() / size
                        yield Entry(record.log_time, topics[record.channel_id], content)
                self.is_finished = True
            except (McapError, ValueError, KeyError, struct.error, RecursionError):
                # An unfinished file may end in any bytes, such as the zeros of a power cut.
                offset = file.tell()
                file.seek(max(size - len(MAGIC), 0))
                if version and file.read() == MAGIC:
                    raise InputError(f"{self.path} is damaged near byte {offset}") from None
        if version is None:
            raise InputError(f"{self.path} is not a pdaf recording")
        if version not in READABLE_FORMATS:
            raise InputError(
                f"{self.path} has format {version}, and this pdaf reads "
                f"{' and '.join(READABLE_FORMATS)}"
            )
