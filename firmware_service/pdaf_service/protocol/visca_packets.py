"""VISCA's framing and its encoding of numbers."""

import re
from collections.abc import Sequence

MAX_PACKET_BYTES = 16

# From a controller's header to the terminator. A later header starts a new packet, as after noise.
_BODY = rb"[\x81-\x88][^\x81-\x88\xff]*"
_PACKET, _UNFINISHED = re.compile(_BODY + rb"(?=\xff)"), re.compile(_BODY + rb"\Z")


class PacketReader:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Return the packets that `data` ends, without terminators, cut to `MAX_PACKET_BYTES`."""
        data = self._partial + data
        unfinished = _UNFINISHED.search(data)
        self._partial = unfinished[0][:MAX_PACKET_BYTES] if unfinished else b""
        return [packet[:MAX_PACKET_BYTES] for packet in _PACKET.findall(data)]


def encode_nibbles(value: int) -> bytes:
    """Return a 16-bit `value` as `0p 0q 0r 0s`."""
    return bytes(value >> shift & 0xF for shift in (12, 8, 4, 0))


def decode_nibbles(nibbles: Sequence[int]) -> int:
    """Return the value of `0p 0q 0r 0s`."""
    return sum(nibble << shift for nibble, shift in zip(nibbles, (12, 8, 4, 0), strict=True))


def is_nibble_sequence(values: Sequence[int], count: int) -> bool:
    return len(values) == count and max(values) <= 0xF
