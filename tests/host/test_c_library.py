"""The C host library: its unit tests, and its example against the daemon over a noisy link."""

import os
import random
import select
import shutil
import subprocess
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from support.daemon_process import DaemonProcess, HostPort
from support.in_process_service import PROFILE

SOURCE_DIRECTORY = Path(__file__).parents[2] / "host/c"
LIBRARY = SOURCE_DIRECTORY / "pdaf_host.c"
FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
CORRUPTION_PROBABILITY = 0.004

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")


def compile_program(output_path, *arguments):
    command = ["cc", *FLAGS, "-I", SOURCE_DIRECTORY, "-o", output_path, *arguments, LIBRARY]
    subprocess.run(command, check=True)
    return output_path


def test_the_unit_tests_pass_under_sanitizers(tmp_path):
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = compile_program(tmp_path / "t", *sanitizers, Path(__file__).with_name("unit_tests.c"))
    subprocess.run([program], check=True, env={"ASAN_OPTIONS": "detect_leaks=0"})


def test_it_calls_only_string_functions_and_has_no_writable_globals(tmp_path):
    library = compile_program(tmp_path / "host.o", "-c", "-fno-stack-protector")
    listing = subprocess.check_output(["nm", library], text=True)
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    undefined = [name.lstrip("_") for kind, name in symbols if kind == "U"]
    assert undefined
    assert all(name.startswith(("mem", "str")) for name in undefined)
    assert not [name for kind, name in symbols if kind in "bBdD"]


def test_the_example_commands_the_daemon_over_a_noisy_link(tmp_path):
    program = compile_program(tmp_path / "example", SOURCE_DIRECTORY / "example_posix.c")
    profile = PROFILE.model_dump_json(indent=8).encode()
    (tmp_path / "profile.json").write_bytes(profile)
    requests = ["SUBSCRIBE state", "MODE auto", "focus", f"upload profile {tmp_path}/profile.json"]
    requests += [*["TRIGGER"] * 60, "STORE", "MOVE code 5000"]
    rng = random.Random(0)
    with (
        DaemonProcess(fps=100, host={"allow_uploads": True}) as daemon,
        closing(HostPort()) as port,
    ):
        daemon.start()
        peers = {port.descriptor: daemon.host, daemon.host.descriptor: port}
        with subprocess.Popen([program, port.path, *requests], stdout=subprocess.PIPE) as host:
            while host.poll() is None:
                for end in select.select(list(peers), [], [], 0.02)[0]:
                    data = os.read(end, 4096)
                    flips = (rng.random() < CORRUPTION_PROBABILITY for _ in data)
                    peers[end].write(bytes(a ^ b << 2 for a, b in zip(data, flips, strict=True)))
            lines = host.stdout.read().decode().splitlines()
        assert (host.returncode, lines[-1].split()[:2]) == (1, ["ERR", "RANGE"])
        assert any(line.startswith("EVT STATE state=") for line in lines)
        (result,) = (line.split() for line in lines if line.startswith("focused at"))
        assert int(result[2]) == pytest.approx(1000 * PROFILE.get_dioptres_at(700), abs=300)
        assert daemon.client.identify().profile == sha256(profile).hexdigest()[:12]
        counters = daemon.client.counters()
        assert daemon.client.status().cycle == 61
        assert min(counters.repeats, counters.host_crc) > 0
