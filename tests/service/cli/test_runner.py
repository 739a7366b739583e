import errno
import subprocess
import sys

import click
import pytest

from pdaf_hw.errors import InputError
from pdaf_models.errors import ModelInputError
from pdaf_service.cli.runner import run_cli


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (InputError("x is 3", "give 4"), "x is 3; give 4"),
        (ModelInputError("no such\nmodel"), "no such model"),
        (OSError(errno.ENOSPC, "No space left", "/a/b"), "/a/b: No space left"),
        (ValueError("a bug"), None),
    ],
)
def test_only_user_errors_lose_their_traceback(monkeypatch, capsys, error, message):
    @click.command()
    def raise_error():
        raise error

    monkeypatch.setattr(sys, "argv", ["pdaf", "fail"])
    with pytest.raises(SystemExit if message else ValueError) as raised:
        run_cli(click.Group(commands={"fail": raise_error}), {})
    if message:
        assert (raised.value.code, capsys.readouterr().err) == (2, f"error: {message}\n")


@pytest.mark.parametrize(
    ("program", "command", "missing", "extra"),
    [
        ("pdaf_offline.cli", "evaluate --out report", "matplotlib", "offline"),
        ("pdaf_offline.cli", "train", "torch", "offline"),
        ("pdaf_offline.cli", "lightfield views x", "torch", "lightfield"),
        ("pdaf_service.cli.main", "bench", "cv2", "bench"),
    ],
)
def test_a_missing_package_names_its_commands_extra(tmp_path, program, command, missing, extra):
    code = f"import sys; sys.modules['{missing}'] = None; from {program} import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", code, *command.split()], capture_output=True, text=True, cwd=tmp_path
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert f"-m pip install 'pdaf[{extra}]'" in process.stderr
