"""Kills a process at random moments while it writes through the real `StateStore`.

Write number n is a pure function of n, and is reported on a pipe once the store has returned.
After a kill, the directory must hold exactly the last reported write, or the one after it.
Run as a script, this forks each writer, so that a kill costs no interpreter start-up.
"""

import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
from hashlib import sha256
from pathlib import Path

from pdaf_service.daemon.parameters import FocusParameters
from pdaf_service.daemon.state_store import Preset, StateStore, StoredSettings, StoredState

MAX_KILL_DELAY_S = 0.02
REPORT = struct.Struct("q")


def make_write(number):
    """Return the name and arguments of the `StateStore` method for write `number`."""
    rng, parameters = random.Random(number), FocusParameters(transition_s=number % 1000 / 100)
    preset = Preset(mode="manual", windows=parameters.windows, lens_dioptres=number)
    return rng.choice(
        [
            *[("save_settings", StoredSettings(focus=parameters, lens_dioptres=number))] * 3,
            *[("save_preset", rng.randrange(8), preset)] * 3,
            ("save_preset", rng.randrange(8), None),
            ("save_upload", "profile", rng.randbytes(5_000)),
            ("save_upload", "actor", rng.randbytes(400_000)),
            ("clear_sections", *rng.sample(["settings", "presets", "uploads"], rng.randint(1, 3))),
        ]
    )


def predict_state(state, number):
    """Return `state` after write `number`, computed without the store."""
    match make_write(number):
        case "save_settings", settings:
            changes = {"settings": settings}
        case "save_preset", index, preset:
            presets = {key: value for key, value in state.presets.items() if key != index}
            changes = {"presets": presets | ({index: preset} if preset else {})}
        case "save_upload", kind, content:
            changes = {"uploads": state.uploads | {kind: sha256(content).hexdigest()}}
        case "clear_sections", *sections:
            changes = {name: None if name == "settings" else {} for name in sections}
    return state.model_copy(update=changes)


def kill_writer(directory, first_number, delay_s):
    """Return the number of the write that was in progress when the writer was killed."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            for number in range(first_number, first_number + 5000):
                name, *arguments = make_write(number)
                getattr(StateStore(directory), name)(*arguments)
                os.write(writer, REPORT.pack(number))
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as reports:  # noqa: PTH123
        content = reports.read(REPORT.size)
        time.sleep(delay_s)
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "the writer failed before it was killed"
        return first_number + len(content + reports.read()) // REPORT.size


def check_kills(directory, kill_count):
    rng, expected, next_number = random.Random(0), StoredState(), 0
    errors, mid_write_count = [], 0
    for _ in range(kill_count):
        interrupted = kill_writer(directory, next_number, rng.uniform(0, MAX_KILL_DELAY_S))
        for number in range(next_number, interrupted):
            expected = predict_state(expected, number)
        mid_write_count += any(directory.glob(".*.partial"))
        store = StateStore(directory)
        store.load_state()
        allowed = expected.model_dump(), predict_state(expected, interrupted).model_dump()
        if store.state.model_dump() not in allowed:
            errors.append(f"wrong state after write {interrupted}")
        if not all(map(store.get_upload_path, store.state.uploads)):
            errors.append(f"corrupt upload after write {interrupted}")
        expected, next_number = store.state, interrupted + 1
    return {
        "kill_count": kill_count,
        "kills_with_a_partial_file": mid_write_count,
        "write_count": next_number,
        "file_count": len(list(directory.iterdir())),
        "errors": errors,
    }


def run_kill_test(directory, kill_count):
    """Run `check_kills` in a new process, because forking one that has threads is unsafe."""
    command = [sys.executable, "-P", __file__, directory, str(kill_count)]
    return json.loads(subprocess.check_output(command))


if __name__ == "__main__":
    print(json.dumps(check_kills(Path(sys.argv[1]), int(sys.argv[2]))))
