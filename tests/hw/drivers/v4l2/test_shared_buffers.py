"""The matching of libcamera's embedded buffers to frames. tests/hw/kernel runs it on a kernel."""

import os
import time
from types import SimpleNamespace

import pytest
from support.backends import kernel  # noqa: F401
from support.fake_pi import IMX708, DmaBuffer

from pdaf_hw.drivers.v4l2 import shared_buffers

BUFFER_COUNT = 12
FRAME_NS = 30_000_000


class Rotation:
    """libcamera's queue on a virtual clock. Each buffer holds the number of its frame."""

    def __init__(self, kernel):  # noqa: F811
        self.node = kernel.attach_camera("unicam", IMX708).embedded
        self.node.dma_buffers = [DmaBuffer(kernel, 100) for _ in range(BUFFER_COUNT)]
        self.frame_number = self._fill_count = 0

    def get_time_ns(self):
        return self.frame_number * FRAME_NS + FRAME_NS // 2

    def run_frame(self, is_sampled=True):
        self.frame_number += 1
        buffer = self.node.dma_buffers[self._fill_count % BUFFER_COUNT]
        self._fill_count += 1
        os.pwrite(buffer.fd, bytes([self.frame_number]), 0)
        if is_sampled:
            buffer.timestamp_ns = self.frame_number * FRAME_NS
            while not any(time_ns == buffer.timestamp_ns for time_ns, _ in self.reader._samples):
                time.sleep(0.001)
            buffer.timestamp_ns = 0

    def read_frame(self, number):
        data = self.reader.read_buffer(number * FRAME_NS, FRAME_NS, slice(1))
        return data and data[0]


@pytest.fixture
def rotation(kernel, monkeypatch):  # noqa: F811
    rotation = Rotation(kernel)
    clock = SimpleNamespace(monotonic_ns=rotation.get_time_ns, monotonic=lambda: 0)
    monkeypatch.setattr(shared_buffers, "time", clock)
    with shared_buffers.SharedBufferReader(rotation.node.path) as rotation.reader:
        yield rotation


def test_a_buffer_is_read_until_shortly_before_it_is_refilled(rotation):
    for _ in range(20):
        rotation.run_frame()
    assert [rotation.read_frame(number) for number in range(1, 21)] == [None] * 10 + [
        *range(11, 21)
    ]


def test_a_frame_that_was_not_sampled_is_read_once_a_later_one_confirms_the_rotation(rotation):
    for is_sampled in [True] * 11 + [False] * 2:
        rotation.run_frame(is_sampled)
    assert rotation.read_frame(12) is None
    rotation.run_frame()
    assert [rotation.read_frame(number) for number in (12, 13)] == [12, 13]


def test_a_frame_beside_a_dropped_one_is_not_guessed(rotation):
    rotation.run_frame()
    rotation.frame_number += 1
    rotation.run_frame(is_sampled=False)
    rotation.run_frame()
    assert [rotation.read_frame(number) for number in (1, 2, 3, 4)] == [1, None, None, 4]


def test_a_descriptor_that_is_not_a_dma_buffer_is_not_read(rotation, tmp_path):
    rotation.run_frame()
    with (tmp_path / "other").open("w+b", buffering=0) as file:
        file.write(bytes(100))
        os.dup2(file.fileno(), rotation.node.dma_buffers[0].fd)
    assert rotation.read_frame(1) is None
