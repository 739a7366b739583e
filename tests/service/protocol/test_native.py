import re
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_process_service import InProcessService

from pdaf_hw.framing import LineReader, encode_line
from pdaf_service.protocol import messages
from pdaf_service.protocol.messages import Refusal
from pdaf_service.protocol.native import REPLY_CACHE_SIZE, NativeSession, remove_polling
from pdaf_service.protocol.requests import USAGE

PAGE = (Path(__file__).parents[3] / "docs/protocol.md").read_text()


def send_request(session, text, sequence=1):
    ((number, reply),) = LineReader().feed(session.receive_bytes(encode_line(sequence, text)))
    assert number == sequence
    return reply


@pytest.fixture
def futures(service, monkeypatch):
    """The futures of the service's deferred requests, which the test completes."""
    created = []
    monkeypatch.setattr(service, "submit", lambda _: created.append(Future()) or created[-1])
    return created


@pytest.mark.parametrize("example", re.findall(r"```native\n(.*?)```", PAGE, re.S))
def test_the_documented_examples_are_byte_exact(example, monkeypatch):
    monkeypatch.setattr("pdaf_service.daemon.service.VERSION", "0.2.0")
    with InProcessService(focus={"controller": "actor"}) as service:
        session, output = NativeSession(service), b""
        for line in example.splitlines(keepends=True):
            if line.startswith("> "):
                assert output == b""
                output = session.receive_bytes(line[2:].encode())
                output += session.handle_status(service.get_status(), 0, False)
            elif line.startswith("< "):
                output = output or service.run_session(session, 30)
                assert output.startswith(line[2:].encode()), output
                output = output[len(line) - 2 :]
    assert output == b""


def test_a_repeat_is_answered_again_but_not_executed_again(service):
    session = NativeSession(service)
    first = send_request(session, "TRIGGER", 7)
    for sequence in range(8, 7 + REPLY_CACHE_SIZE):
        send_request(session, "STATUS", sequence)
    assert send_request(session, "trigger", 7) == first == "OK cycle=1"
    assert (service.get_status().cycle, service.get_counters().repeats) == (1, 1)


def test_a_restarted_host_may_reuse_its_numbers_after_id(service):
    session = NativeSession(service)
    assert send_request(session, "TRIGGER", 2) == "OK cycle=1"
    send_request(session, "ID", 1)
    assert send_request(session, "TRIGGER", 2) == "OK cycle=2"


@pytest.mark.parametrize("text", ["SAVE", "CAPTURE dng focus", "PRESET set 3", "UPLOAD commit"])
def test_a_repeated_deferred_request_runs_once_and_is_answered_when_done(service, futures, text):
    session = NativeSession(service)
    assert session.receive_bytes(encode_line(1, text) * 2) == b""
    futures[0].set_result("file=a")
    assert service.run_session(session, 2) == encode_line(1, "OK file=a")
    assert (send_request(session, text), len(futures)) == ("OK file=a", 1)


def test_a_deferred_error_is_reported_in_characters_that_a_line_can_hold(service, futures):
    session = NativeSession(service)
    session.receive_bytes(encode_line(1, "SAVE"))
    futures[0].set_exception(Refusal("DISK", "é$*\n" * 100))
    ((_, reply),) = LineReader().feed(service.run_session(session, 1))
    assert reply.startswith("ERR DISK ????")


@pytest.mark.parametrize(
    ("code", "texts"),
    [
        ("COMMAND", ["FOCUS", "PREVIEW", "IMAGE", "READ a 0", "CAPTURE download"]),
        ("ARGUMENT", ["SAVE /tmp/x", "MODE fast", "SPEED slow", "SUBSCRIBE", "SUBSCRIBE state x"]),
        ("ARGUMENT", ["MOVE 300", "MOVE code 3.5", "MOVE dioptres nan", "MOVE dioptres 1_0"]),
        ("ARGUMENT", ["LIMITS nan 1", "WINDOWS", "WINDOWS 0,0,1", "WINDOWS 0,0,1,1,1.5", "RESET"]),
        ("ARGUMENT", ["CAPTURE png", "CAPTURE focus bracket 2 0 1", "EXPOSURE auto 2", "TRACK 1"]),
        ("RANGE", ["MOVE code " + "9" * 220, "MOVE dioptres " + "9" * 220 + " manual"]),
        ("RANGE", ["MOVE code -1 manual", "MOVE code 9999 manual", "LIMITS 4 1", "LIMITS 50 60"]),
        ("RANGE", ["WINDOW 0.5 0.5 0.6 0.1", "WINDOW 0 0 0 0", "WINDOWS 0,0,.5,.5 .9,0,.5,.5"]),
        ("RANGE", ["WINDOWS" + " 0,0,1,1" * 11, "WINDOWS 0,0,1,1,0", "WINDOWS 1", "SUBJECT 0"]),
        ("RANGE", ["HOLD -1", "TRANSITION 11", "PRESET recall 5", "PRESET set 128"]),
        ("RANGE", ["EXPOSURE 500", "EXPOSURE 10 0.5", "EXPOSURE 10 100", "CAPTURE bracket 3 5 1"]),
        ("MODE", ["MOVE code 500"]),
        ("DISABLED", ["UPLOAD begin actor 9 00000000", "UPLOAD commit", "RESET uploads"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0][:16],
)
def test_a_bad_request_is_refused_and_changes_nothing(code, texts):
    with InProcessService(focus={"mode": "continuous"}) as service:

        def read_state():
            status = replace(service.get_status(), frame=0, shift=None, confidence=None)
            return status, service.get_settings(), service.get_windows()

        service.run_frames(30)
        before = read_state()
        for text in texts:
            assert service.send_request(text).split()[:2] == ["ERR", code], text
            assert read_state() == before, text


def test_an_echoing_line_gets_no_reply(service):
    session = NativeSession(service)
    replies = session.receive_bytes(encode_line(1, "ID") + encode_line(2, "X") + b"$bad\n")
    assert session.receive_bytes(session.get_greeting() + replies) == b""


def test_congestion_drops_frame_events_but_not_state_events():
    with InProcessService(focus={"mode": "continuous"}) as service:
        session = NativeSession(service)
        send_request(session, "SUBSCRIBE state frame")
        output = b"".join(session.handle_status(service.run_frames(), 0, True) for _ in range(30))
        events = [text.split()[:3] for _, text in LineReader().feed(output)]
        assert events == [["EVT", "STATE", "state=focused"]]
        assert service.get_counters().unsent == 30


def test_polling_is_removed_from_recorded_traffic_and_commands_are_kept(service):
    session = NativeSession(service)

    def get_recorded(text):
        request = encode_line(1, text)
        return remove_polling(request + session.receive_bytes(request)).count(b"\n")

    assert {get_recorded(text) for text in ("STATUS", "SETTINGS", "TRACKING", "WINDOWS 0")} == {0}
    assert {get_recorded(text) for text in ("SPEED fast", "WINDOWS 0,0,1,1", "CANCEL")} == {2}


KEYWORDS = ["code", "dioptres", "default", "low", "nan", "-", "on", "off", "set", "0,0,1,1", "data"]
WORDS = (
    st.sampled_from([*USAGE, *messages.MODES, *messages.TOPICS, *KEYWORDS])
    | st.floats(-20, 1100).map("{:.2f}".format)
    | st.integers(-5, 1100).map(str)
)
REQUESTS = st.tuples(st.sampled_from(list(USAGE)), st.lists(WORDS, max_size=4).map(" ".join))


@settings(max_examples=40)
@given(st.lists(REQUESTS.map(" ".join) | st.binary(max_size=40), max_size=20))
def test_any_input_gets_well_formed_replies_and_leaves_it_answering(pieces):
    with InProcessService() as service:
        session = NativeSession(service)
        for number, piece in enumerate(pieces, 2):
            data = piece if isinstance(piece, bytes) else encode_line(number, piece)
            output = session.receive_bytes(data) + service.run_session(session, 1)
            assert None not in LineReader().feed(output)
        assert b"$1 OK product=pdaf" in session.receive_bytes(encode_line(1, "ID"))
