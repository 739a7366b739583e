"""The line framing of the lens link and the host protocol: `$12 MOVE 300*876A` and a newline.

The bridge's firmware runs this same file, so it is restricted to MicroPython's subset.
"""

MAX_LINE_BYTES = 256
MAX_SEQUENCE = 65535
UNSOLICITED = 0
"""The sequence number of a line that answers no request."""
REPLY_WORDS = ("OK", "ERR", "EVT")
"""A line that starts with one of these is never answered, so an echo cannot cause a reply loop."""


def compute_bitwise_crc(data: bytes, crc: int) -> int:
    """Return `binascii.crc_hqx(data, crc)`, which MicroPython lacks."""
    for byte in data:
        crc ^= byte << 8
        for _ in range(8):
            crc = (crc << 1 ^ 0x1021 if crc & 0x8000 else crc << 1) & 0xFFFF
    return crc


try:
    from binascii import crc_hqx
except ImportError:
    crc_hqx = compute_bitwise_crc  # type: ignore[assignment]


def build_crc_frame(body: bytes) -> bytes:
    """Frame `body`, which starts with its sequence number. The check is CRC-16/CCITT-FALSE."""
    return b"$" + body + b"*%04X\n" % crc_hqx(body, 0xFFFF)


def encode_line(sequence: int, text: str) -> bytes:
    """Frame `text`: printable ASCII without `$` or `*`."""
    return build_crc_frame(f"{sequence} {text}".encode())


def get_next_sequence(sequence: int) -> int:
    """Return the successor of `sequence`, wrapping from `MAX_SEQUENCE` to 1."""
    return sequence % MAX_SEQUENCE + 1


def decode_line(line: bytes) -> tuple[int, str] | None:
    """Return `(sequence, text)` from the bytes between `$` and the newline, or None if corrupt."""
    body = line[:-5]
    if not body or line[-5:].upper() != b"*%04X" % crc_hqx(body, 0xFFFF):
        return None
    if min(body) < 0x20 or max(body) > 0x7E or b"*" in body:
        return None
    fields = body.decode().split(" ", 1)
    if len(fields) < 2 or not fields[0].isdigit() or len(fields[0]) > 5:
        return None
    sequence, text = int(fields[0]), fields[1].strip()
    return (sequence, text) if sequence <= MAX_SEQUENCE and text else None


class LineReader:
    """An incremental line parser. `$` resynchronises it, so noise cannot corrupt the next line."""

    def __init__(self, max_line_bytes: int = MAX_LINE_BYTES) -> None:
        self._max_body_bytes = max_line_bytes - 2  # less the `$` and the newline
        self._partial: bytes | None = None

    def feed(self, data: bytes) -> list[tuple[int, str] | None]:
        """Return the lines that `data` completes; None for a corrupt, truncated or long one."""
        lines: list[tuple[int, str] | None] = []
        for index, chunk in enumerate(data.replace(b"\r", b"\n").split(b"$")):
            if index:
                if self._partial is not None:
                    lines.append(None)
                self._partial = b""
            if self._partial is None:
                continue
            end = chunk.find(b"\n")
            self._partial += chunk if end < 0 else chunk[:end]
            if len(self._partial) > self._max_body_bytes:
                lines.append(None)
            elif end >= 0:
                lines.append(decode_line(self._partial))
            else:
                continue
            self._partial = None
        return lines
