"""The `[video]` and `[capture]` tables of the daemon's configuration."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator, Field

from pdaf_hw.storage.schema import Document

CONTAINER_BY_SUFFIX = {".mp4": "mp4", ".mkv": "matroska", ".ts": "mpegts", ".h264": "h264"}
CONTAINER_BY_SCHEME = {"rtsp": "rtsp", "udp": "mpegts"}
UDP_PARAMETERS = ("ttl", "localaddr", "broadcast", "pkt_size")

VideoSide = Annotated[int, Field(ge=64, le=4096)]


def is_url(output: str) -> bool:
    """Return whether a video `output` is a network address rather than a file path."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", output) is not None


def redact_credentials(text: str) -> str:
    """Return `text` without the user information of any URL in it, or an RTSP URL's query."""
    text = re.sub(r"(?<=://)[^\s]*@", "***@", text)
    return re.sub(r"(rtsp://[^\s?]*\?)[^\s']+", r"\1***", text)


def _validate_output(output: str) -> str:
    redacted = redact_credentials(output)
    if not output.isprintable():
        raise ValueError(f"must have no control characters, got {redacted!a}")
    if not is_url(output):
        if Path(output).suffix.lower() not in CONTAINER_BY_SUFFIX:
            suffixes = ", ".join(CONTAINER_BY_SUFFIX)
            raise ValueError(
                f"must be a file that ends in {suffixes}, or an rtsp:// or udp:// URL, "
                f"got '{redacted}'"
            )
        return output
    url = urlsplit(output)
    if url.scheme not in CONTAINER_BY_SCHEME:
        raise ValueError(f"a URL must start with rtsp:// or udp://, got '{redacted}'")
    try:
        has_valid_port = url.port != 0 and (url.port is not None or url.scheme == "rtsp")
    except ValueError:
        has_valid_port = False
    if not url.hostname or not has_valid_port:
        raise ValueError(f"a URL must name the receiver's host and port, got '{redacted}'")
    if url.scheme == "udp" and not set(parse_qs(url.query, True)) <= set(UDP_PARAMETERS):
        raise ValueError(f"a udp:// URL takes only {', '.join(UDP_PARAMETERS)}, got '{redacted}'")
    return url.scheme + output[len(url.scheme) :]  # FFmpeg needs the scheme in lower case


class VideoSettings(Document):
    output: Annotated[str, AfterValidator(_validate_output)] | None = None
    """A file, an RTSP server to publish to, or a UDP receiver. None turns video off."""
    size: tuple[VideoSide, VideoSide] = (1280, 720)
    """The box that the image is scaled to fit, before rotation."""
    bitrate_kbps: Annotated[int, Field(ge=50, le=50_000)] = 4000


class CaptureSettings(Document):
    directory: Path | None = None
    quota_mb: Annotated[float, Field(ge=0, le=1e7)] = 1000.0
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 92
    switch_mode: bool = True
    """Switch to the sensor's largest mode for a still, which interrupts video and focus."""
