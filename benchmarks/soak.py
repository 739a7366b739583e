"""A soak of the real daemon, with corrupted bytes on both serial links and device outages.

Frames are synthetic phase grids, served unpaced. The host sends every kind of request that a
serial port takes, uploads included. The daemon journals the commands that it executes, which must
equal those that the host had accepted. Afterwards a restarted daemon must have the stored state.
Exits 1 on a wrong or repeated command, a hang, a lens out of its limits, or growing memory.
"""

import base64
import random
import sys
import time
import zlib
from collections import Counter
from hashlib import sha256
from pathlib import Path

import click
import numpy as np
from rich.console import Console
from rich.progress import track

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.daemon_process import DEFAULT_TIMEOUT_S, DaemonProcess, get_resident_mb
from support.in_process_service import PROFILE
from support.synthetic_camera import Condition

from pdaf_hw.framing import LineReader, encode_line, get_next_sequence
from pdaf_service.cli.runner import json_option, print_json
from pdaf_service.protocol import messages
from pdaf_service.protocol.requests import parse_command, split_request

CORRUPTION_PROBABILITY = 0.01
RETRY_TIMEOUT_S = 0.01
WIDEST_LIMITS, WIDEST_CODES = (1, 14), range(477, 894)
MAX_GROWTH_MB = 2
UPLOAD_CHUNK_BYTES = 48
CAPTURE_REQUESTS = ("CAPTURE", "CAPTURE focus", "CAPTURE bracket 2 5 9")
QUERIES = ("STATUS", "COUNTERS", "SETTINGS", "TRACKING", "MEDIA", "WINDOWS 0", "SUBJECT 0")


def make_noisy_cable(seed):
    rng = random.Random(seed)
    return lambda data: bytes(
        byte ^ rng.randrange(1, 256) if rng.random() < CORRUPTION_PROBABILITY else byte
        for byte in data
    )


def make_random_requests(rng):
    """Return one request, or a sequence that belongs together."""
    (far, near), choose = WIDEST_LIMITS, rng.choice

    def make_window(separator):
        return separator.join(
            [f"{rng.uniform(0, 0.5):.2f}", f"{rng.uniform(0, 0.5):.2f}", ".4", ".4"]
        )

    if rng.random() < 0.03:  # these wait for the disk or reopen the devices
        return choose(
            [
                ["STORE"],
                [choose(["SAVE", *CAPTURE_REQUESTS])],
                [f"PRESET {choose(['set', 'set', 'clear'])} {rng.randrange(4)}"],
                [f"RESET {choose(messages.RESET_SCOPES)}"],
                ["STANDBY on", "TRIGGER", "STANDBY off"],
            ]
        )
    return [
        choose(
            [
                *[choose(QUERIES)] * 3,
                "TRIGGER",
                "CANCEL",
                f"MODE {choose(messages.MODES)}",
                f"SENSITIVITY {choose(messages.SENSITIVITIES)}",
                f"SPEED {choose(messages.SPEEDS)}",
                f"RANGE {choose(messages.RANGES)}",
                f"PAUSE {choose(messages.PAUSE_ACTIONS)}",
                f"PRIORITY {choose(messages.PRIORITIES)}",
                f"{choose(['HOLD', 'TRANSITION'])} {rng.uniform(-0.1, 0.5):.2f}",
                f"TRACK {choose(['on', 'off'])}",
                f"WINDOW {make_window(' ')}",
                f"WINDOWS {make_window(',')},{rng.randrange(9)} {make_window(',')}",
                f"LIMITS {rng.uniform(far, far + 3):.2f} {rng.uniform(near - 3, near):.2f}",
                f"MOVE code {rng.randrange(-100, 1200)}{choose(['', ' manual'])}",
                f"PRESET recall {rng.randrange(4)}",
                choose(["SHARPNESS", "EXPOSURE auto", f"EXPOSURE {rng.randrange(1, 50)} 2"]),
            ]
        )
    ]


class NoisyHost:
    """Retries as docs/protocol.md specifies."""

    def __init__(self, port):
        self.accepted, self.retry_count, self.reply_counts = [], 0, Counter()
        self._port, self._cable = port, make_noisy_cable(1)
        self._reader, self._sequence = LineReader(), 0

    def send_request(self, text):
        self._sequence = get_next_sequence(self._sequence)
        deadline_s = time.monotonic() + 3 * DEFAULT_TIMEOUT_S
        while (reply := self._attempt_request(encode_line(self._sequence, text))) is None:
            self.retry_count += 1
            if time.monotonic() > deadline_s:
                raise click.ClickException(f"the daemon hung on {text}")
        if "see the daemon's log" in reply:
            raise click.ClickException(f"{text} caused an internal error")
        if reply.startswith("OK"):
            self.reply_counts[text.split()[0]] += 1
            if text not in QUERIES and not text.startswith(("UPLOAD begin", "UPLOAD data")):
                self.accepted.append(repr(parse_command(split_request(text))))
        return reply

    def upload_profile(self, content):
        self.send_request(f"UPLOAD begin profile {len(content)} {zlib.crc32(content):08X}")
        for offset in range(0, len(content), UPLOAD_CHUNK_BYTES):
            chunk = base64.b64encode(content[offset : offset + UPLOAD_CHUNK_BYTES]).decode()
            self.send_request(f"UPLOAD data {offset} {chunk}")
        return self.send_request("UPLOAD commit")

    def _attempt_request(self, request):
        self._port.write(self._cable(request))
        while data := self._port.read(RETRY_TIMEOUT_S):
            lines = self._reader.feed(self._cable(data))
            for sequence, text in filter(None, lines):
                if sequence == self._sequence:
                    return text
            if None in lines or (0, "ERR FRAME") in lines:
                break
        return None


def inject_fault(daemon, index, cable):
    """Start outage `index`, from 0 to 4, and return the function that ends it."""
    if index == 0:
        daemon.unplug_lens()
        return lambda: (daemon.plug_lens(), setattr(daemon.bridge, "cable", cable))
    if index == 1:
        daemon.bridge.cable = lambda data: b""
        return lambda: (daemon.bridge.reboot(), setattr(daemon.bridge, "cable", cable))
    daemon.set_camera((Condition.MISSING, Condition.STALLED, Condition.FROZEN)[index - 2])
    return lambda: daemon.set_camera(Condition.GOOD)


def run_upload(daemon, host, round_index):
    """Upload a profile, every second one with a false phase offset. Returns the outcome."""
    changes = {"serial_number": str(round_index), "phase_offset": ((200.0 * (round_index % 2),),)}
    content = PROFILE.model_copy(update=changes).model_dump_json().encode()
    previous_id = daemon.client.identify().profile
    reply = host.upload_profile(content)
    is_accepted = reply.startswith("OK")
    expected_id = sha256(content).hexdigest()[:12] if is_accepted else previous_id
    if daemon.client.identify().profile != expected_id:
        raise click.ClickException(f"the profile in use contradicts the reply {reply}")
    return "uploads_accepted" if is_accepted else "uploads_rolled_back"


def run_soak(daemon, host, frame_count, request_count, round_count):
    """Return the counts of outages and uploads, and the resident memory after each round."""
    rng, cable, memory_mb = random.Random(0), make_noisy_cable(2), []
    counts = Counter(outages=0, uploads_accepted=0, uploads_rolled_back=0)
    daemon.bridge.cable = cable
    for index in track(range(1, round_count + 1), "Soaking", console=Console(stderr=True)):
        daemon.set_camera(in_focus=rng.randrange(450, 950))
        clear_fault = inject_fault(daemon, index // 5 % 5, cable) if index % 5 == 2 else None
        for _ in range(request_count // round_count):
            for text in make_random_requests(rng):
                host.send_request(text)
        if clear_fault:
            daemon.wait_for_status(state="fault")
            clear_fault()
            counts["outages"] += 1
        daemon.wait_for_status(fault="none")
        if index % 5 == 4:
            counts[run_upload(daemon, host, index)] += 1
        daemon.pass_frames(frame_count * index // round_count - daemon.client.counters().frames)
        memory_mb.append(get_resident_mb(daemon.process.pid))
    return counts, memory_mb


def read_stored_settings(daemon):
    settings = daemon.client.get_settings().to_text().rpartition(" preset=")[0]
    return settings, daemon.client.get_windows(), daemon.client.identify()


def is_journal_consistent(journal, accepted):
    """A deferred request is journalled when it starts, so failed ones are journalled too."""
    immediate = tuple(f"{command.__name__}(" for command in messages.Command.__args__)

    def select_immediate(lines):
        return [line for line in lines if line.startswith(immediate)]

    return select_immediate(journal) == select_immediate(accepted) and not (
        Counter(accepted) - Counter(journal)
    )


@click.command(help=__doc__)
@click.option("--frames", "frame_count", default=1_000_000, show_default=True)
@click.option("--requests", "request_count", default=100_000, show_default=True)
@click.option("--controller", default="actor", show_default=True)
@click.option("--quick", is_flag=True, help="A short run, without the memory check.")
@json_option
def main(frame_count, request_count, controller, quick, as_json):
    round_count = 200
    if quick:
        frame_count, request_count, round_count = 2000, 600, 15
    focus = {"controller": controller, "limits_dioptres": WIDEST_LIMITS}
    with DaemonProcess(fps=0, focus=focus, host={"allow_uploads": True}) as daemon:
        journal_path = daemon.directory / "journal"
        daemon.start(environment={"PDAF_TEST_JOURNAL": str(journal_path), "PDAF_TEST_ISP": "1"})
        host = NoisyHost(daemon.host)
        counts, memory_mb = run_soak(daemon, host, frame_count, request_count, round_count)
        host.send_request("STORE")
        stored, counters = read_stored_settings(daemon), daemon.client.counters()
        exit_status, journal = daemon.stop(), journal_path.read_text().splitlines()
        is_state_restored = read_stored_settings(daemon.start()) == stored
    # The first quarter fills the recorder's ring and loads what a first fault needs.
    _, second_mb, _, last_mb = map(np.median, np.array_split(memory_mb, 4))
    metrics = {
        "frames": counters.frames,
        "requests": counters.requests - counters.repeats,
        "request_kinds_accepted": len(host.reply_counts),
        "host_retries": host.retry_count,
        "repeats_answered": counters.repeats,
        "lens_moves": len(daemon.driven),
        "lens_retries": counters.retries,
        **counts,
        "captures": host.reply_counts["CAPTURE"],
        "faults": counters.faults,
        "commands_accepted": len(host.accepted),
        "journal_matches": is_journal_consistent(journal, host.accepted),
        "state_restored": is_state_restored,
        # The bridge itself writes 0 when it powers up.
        "moves_out_of_limits": sum(code not in WIDEST_CODES for code in daemon.driven if code),
        "memory_mb": round(last_mb, 2),
        "memory_growth_mb": round(last_mb - second_mb, 2),
        "exit_status": exit_status,
    }
    metrics["passed"] = bool(
        metrics["journal_matches"]
        and is_state_restored
        and not (metrics["moves_out_of_limits"] or exit_status)
        and (quick or last_mb - second_mb < MAX_GROWTH_MB)
    )
    if as_json:
        print_json(metrics)
    else:
        click.echo("\n".join(f"{name:<24}{value}" for name, value in metrics.items()))
    sys.exit(not metrics["passed"])


if __name__ == "__main__":
    main()
