import errno
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pdaf_hw.module import load_module
from pdaf_hw.storage.atomic_write import append_durably, open_atomically, write_atomically
from pdaf_hw.storage.sweep import SweepManifest, SweepWriter


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_writing_through_a_link_replaces_its_target_and_keeps_its_mode(tmp_path):
    (target := tmp_path / "0042.json").write_text("old")
    target.chmod(0o600)
    (link := tmp_path / "profile.json").symlink_to(target.name)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_an_interrupted_write_leaves_only_the_previous_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("write", [write_atomically, append_durably])
def test_a_full_disk_names_the_path(tmp_path, monkeypatch, write):
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError) as raised:
        write(tmp_path / "a", b"content")
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(tmp_path / "a"))


def test_a_full_disk_names_the_sweep_image(tmp_path, monkeypatch):
    writer = SweepWriter(tmp_path, SweepManifest.from_module(load_module("chan2019")))
    monkeypatch.setattr(Image.Image, "save", raise_disk_full)
    with pytest.raises(OSError) as raised:
        writer.add_images(7, left=np.zeros((8, 8), np.uint16))
    assert Path(raised.value.filename) == tmp_path / "left" / "0007.png"
