import binascii

from hypothesis import given
from hypothesis import strategies as st

from pdaf_hw.framing import (
    MAX_LINE_BYTES,
    LineReader,
    build_crc_frame,
    compute_bitwise_crc,
    encode_line,
    get_next_sequence,
)

TEXTS = st.from_regex(r"[A-Z]{1,8}( [a-z0-9=.-]{1,10}){0,4}", fullmatch=True)


def test_the_checksum_is_crc_16_ccitt_false():
    assert build_crc_frame(b"123456789") == b"$123456789*29B1\n"


@given(st.binary())
def test_the_firmwares_crc_equals_the_standard_librarys(data):
    assert compute_bitwise_crc(data, 0xFFFF) == binascii.crc_hqx(data, 0xFFFF)


@given(st.binary(max_size=600), st.integers(0, 65535), TEXTS, st.integers(1, 300))
def test_a_good_line_follows_any_noise_however_it_is_split(noise, sequence, text, size):
    data = noise + encode_line(sequence, text)
    reader = LineReader()
    lines = [line for at in range(0, len(data), size) for line in reader.feed(data[at : at + size])]
    assert lines[-1] == (sequence, text)
    assert lines == LineReader().feed(data)


def test_no_single_wrong_byte_gives_another_line():
    line = encode_line(12, "MOVE 300")
    for index in range(len(line)):
        for byte in range(256):
            corrupt = line[:index] + bytes([byte]) + line[index + 1 :]
            assert set(LineReader().feed(corrupt)) <= {None, (12, "MOVE 300")}


def test_crlf_and_lower_case_hex_are_accepted():
    line = encode_line(1, "id").lower().replace(b"\n", b"\r\n")
    assert LineReader().feed(line * 2) == [(1, "id")] * 2


def test_the_longest_line_passes_and_one_byte_more_does_not():
    text = "A" * (MAX_LINE_BYTES - len(encode_line(1, "")))
    assert LineReader().feed(encode_line(1, text) + encode_line(1, text + "A")) == [(1, text), None]


def test_sequence_numbers_wrap_past_zero():
    assert (get_next_sequence(1), get_next_sequence(65535)) == (2, 1)
