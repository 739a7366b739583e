"""The records that the daemon sends to the video writer's standard input.

The first line is a `WriterSetup` as JSON. Each record is then a `RECORD_HEADER` and its payload.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

H264 = "h264"
RECORD_HEADER = struct.Struct("<16sHHq?I")
READY_LINE = b"ready\n"
"""Printed by the writer when the output has accepted its first frame."""


@dataclass(frozen=True)
class WriterSetup:
    output: str
    """An absolute path or a URL."""
    container: str
    size: tuple[int, int]
    """Of the encoded video, after rotation."""
    rotation_degrees: int
    fps: float
    bitrate_bps: int
    keyframe_interval: int


@dataclass(frozen=True)
class VideoRecord:
    format: str
    """`H264` for an encoded access unit, or FFmpeg's name of an 8-bit pixel format."""
    width: int
    height: int
    timestamp_ns: int
    is_keyframe: bool
    """Whether decoding can start here. True of every unencoded frame."""
    payload: bytes | memoryview

    def pack_header(self) -> bytes:
        fields = self.width, self.height, self.timestamp_ns, self.is_keyframe, len(self.payload)
        return RECORD_HEADER.pack(self.format.encode(), *fields)


def read_records(pipe: IO[bytes]) -> Iterator[VideoRecord]:
    """Yield records until the end of `pipe`. A truncated last record is discarded."""
    while len(header := pipe.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
        name, width, height, timestamp_ns, is_keyframe, length = RECORD_HEADER.unpack(header)
        if len(payload := pipe.read(length)) < length:
            return
        pixel_format = name.rstrip(b"\0").decode()
        yield VideoRecord(pixel_format, width, height, timestamp_ns, is_keyframe, payload)
