"""Importing the real picamera2 on a machine that is not a Raspberry Pi."""

import importlib
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from support.fake_pi import open_anonymous_file

DIRECTORY = Path(__file__).parents[2] / ".tools/picamera2"
UNUSED_DEPENDENCIES = ("kms", "prctl", "pidng.camdefs", "pidng.core")


def import_without_a_board(monkeypatch):
    """Displays are stubbed, buffers are temporary files, and H.264 is in software, as on a Pi 5."""
    monkeypatch.syspath_prepend(DIRECTORY)
    for name in UNUSED_DEPENDENCIES:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    warnings.filterwarnings("ignore", "setDaemon", DeprecationWarning)
    picamera2 = importlib.import_module("picamera2")
    allocator = sys.modules["picamera2.allocators.dmaallocator"]

    class MemoryHeap:
        def alloc(self, name, size):
            return picamera2.dma_heap.UniqueFD(open_anonymous_file(size))

        def close(self):
            pass

    monkeypatch.setattr(allocator, "DmaHeap", MemoryHeap)
    monkeypatch.setattr(allocator, "fcntl", SimpleNamespace(ioctl=lambda *_: 0))
    monkeypatch.setattr(picamera2.encoders, "H264Encoder", picamera2.encoders.LibavH264Encoder)
    return picamera2
