"""The invariants of each parser for any input. The fuzzer and the tests share these."""

from support.in_process_service import InProcessService

from pdaf_hw.framing import MAX_LINE_BYTES, LineReader, build_crc_frame, encode_line
from pdaf_hw.sim.devices.lens_bridge import FakeAk7375, load_firmware
from pdaf_service.protocol.native import NativeSession
from pdaf_service.protocol.visca import ViscaSession
from pdaf_service.protocol.visca_packets import MAX_PACKET_BYTES


def add_framed_lines(data):
    """A fuzzer cannot guess a CRC, so each line is also sent with a valid one."""
    return [data, *(build_crc_frame(b"%d %s" % line) for line in enumerate(data.split(b"\n"), 2))]


def check_lines(replies):
    assert None not in LineReader().feed(replies)
    assert all(len(line) < MAX_LINE_BYTES for line in replies.split(b"\n"))


def check_lens(service):
    low, high = service.get_code_limits()
    assert 0 <= low <= service.get_status().lens <= high <= 1023


def fuzz_native(data):
    with InProcessService(host={"allow_uploads": True}) as service:
        session = NativeSession(service)
        for piece in add_framed_lines(data):
            replies = session.receive_bytes(piece)
            check_lines(replies + session.handle_status(service.get_status(), 0, False))
            check_lens(service)
        check_lines(service.run_session(session, 1))
        assert b"$1 OK product=pdaf" in session.receive_bytes(encode_line(1, "ID"))


def fuzz_visca(data):
    with InProcessService() as service:
        session = ViscaSession(service, (0xC000, 0x1000) if len(data) % 2 else None)
        replies = session.receive_bytes(data) + service.run_session(session, 2)
        for reply in replies.split(b"\xff")[:-1]:
            assert 2 <= len(reply) < MAX_PACKET_BYTES
            assert reply[0] > 0x80 > max(reply[1:])
        check_lens(service)
        assert session.receive_bytes(b"\x88\x30\x01\xff") == b"\x88\x30\x02\xff"


def fuzz_bridge(data):
    driven = []
    chip = load_firmware("vcm_drivers")["Ak7375"](FakeAk7375(driven.append), 0x0C)
    link = load_firmware("link")["Link"](chip, (100, 900))
    for piece in add_framed_lines(data):
        check_lines(link.feed(piece))
    assert all(100 <= code <= 900 for code in driven)
    assert link.feed(encode_line(1, "MOVE 500")).endswith(encode_line(1, "OK 500"))


TARGETS = {"native": fuzz_native, "visca": fuzz_visca, "bridge": fuzz_bridge}
