"""Reassembly of a profile or an actor that a host sends in chunks."""

import zlib
from dataclasses import dataclass

from pdaf_service.protocol.messages import Refusal

MAX_UPLOAD_BYTES = {"profile": 2 << 20, "actor": 8 << 20}


@dataclass(frozen=True)
class UploadHeader:
    kind: str
    size_bytes: int
    crc32: int


class UploadBuffer:
    """Holds the one upload in progress, in memory. Each method raises `Refusal`."""

    def __init__(self, is_enabled: bool):
        self.is_enabled = is_enabled
        self._header: UploadHeader | None = None
        self._content = bytearray()

    def begin_upload(self, header: UploadHeader) -> int:
        """Return the offset of the next chunk: 0, unless `header` resumes the same file."""
        self.require_enabled()
        max_bytes = MAX_UPLOAD_BYTES[header.kind]
        if not 0 < header.size_bytes <= max_bytes:
            raise Refusal("RANGE", f"SIZE must be 1 to {max_bytes} bytes, got {header.size_bytes}")
        if header != self._header:
            self._header, self._content = header, bytearray()
        return len(self._content)

    def append_chunk(self, offset: int, chunk: bytes) -> int:
        """Return the offset of the next chunk."""
        size_bytes = self._get_header().size_bytes
        if offset != len(self._content):
            raise Refusal("UPLOAD", f"OFFSET must be {len(self._content)}, got {offset}")
        if offset + len(chunk) > size_bytes:
            raise Refusal("UPLOAD", f"the chunk ends at {offset + len(chunk)}, past {size_bytes}")
        self._content += chunk
        return len(self._content)

    def verify_upload(self) -> tuple[str, bytes]:
        """Return the kind and content of the complete upload. A wrong CRC discards it."""
        header, content = self._get_header(), bytes(self._content)
        if len(content) < header.size_bytes:
            raise Refusal("UPLOAD", f"only {len(content)} of {header.size_bytes} bytes arrived")
        if (crc32 := zlib.crc32(content)) != header.crc32:
            self.discard_upload()
            raise Refusal("UPLOAD", f"the CRC-32 is {crc32:08X}, expected {header.crc32:08X}")
        return header.kind, content

    def discard_upload(self) -> None:
        self._header, self._content = None, bytearray()

    def require_enabled(self) -> None:
        if not self.is_enabled:
            raise Refusal("DISABLED", "uploads are off; set allow_uploads = true in [host]")

    def _get_header(self) -> UploadHeader:
        self.require_enabled()
        if self._header is None:
            raise Refusal("UPLOAD", "no upload is in progress; send UPLOAD begin")
        return self._header
