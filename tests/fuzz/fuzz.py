"""Coverage-guided fuzzing of one parser, from the inputs that earlier runs kept in corpus.json.

    pip install atheris
    python tests/fuzz/fuzz.py native|visca|bridge DIRECTORY -max_total_time=60

New inputs collect in DIRECTORY. Add to corpus.json any that crash or reach new code.
"""

import json
import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.fuzz_targets import TARGETS

from pdaf_hw import framing
from pdaf_hw.sim.devices.lens_bridge import load_firmware
from pdaf_service.daemon import command_handler
from pdaf_service.protocol import native, requests, upload, visca, visca_packets


def instrument_module(names):
    """Only our parsers: coverage of numpy and pydantic would mask theirs."""
    for value in list(names.values()):
        if getattr(value, "__module__", None) == names["__name__"]:
            for function in vars(value).values() if isinstance(value, type) else [value]:
                if hasattr(function, "__code__"):
                    atheris.instrument_func(function)


def main():
    target, directory = sys.argv.pop(1), Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    corpus = json.loads(Path(__file__).with_name("corpus.json").read_text())
    for number, text in enumerate(corpus[target]):
        (directory / f"kept-{number}").write_bytes(text.encode("latin-1"))
    for names in (
        *map(vars, (framing, native, requests, upload, visca, visca_packets, command_handler)),
        load_firmware("link"),
    ):
        instrument_module(names)
    atheris.Setup([*sys.argv, "-max_len=300", f"-artifact_prefix={directory}/"], TARGETS[target])
    atheris.Fuzz()


if __name__ == "__main__":
    main()
