"""The V4L2 back end against the kernel's own test drivers. `run-in-qemu` runs this in a guest."""

import errno
import fcntl
import multiprocessing
import os
import queue
import threading
import time
from contextlib import closing
from ctypes import c_int
from pathlib import Path

import numpy as np
import pytest
import videodev2 as v4l2
from support.contract import CameraContract, LensContract

from pdaf_hw.drivers.registry import open_camera, open_lens
from pdaf_hw.drivers.settings import CameraSettings, LensSettings
from pdaf_hw.drivers.v4l2.device_node import DeviceNode, read_dma_buffer
from pdaf_hw.drivers.v4l2.discovery import list_media_paths, list_media_sources
from pdaf_hw.drivers.v4l2.media import read_graph, set_link
from pdaf_hw.drivers.v4l2.shared_buffers import SharedBufferReader
from pdaf_hw.drivers.v4l2.stream import get_timestamp_ns
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.window import FULL_FRAME

# Colour bars, with the "PD sites" put on red and on blue pixels.
MODULE = """
name = "bars"
sensor = [640, 360]
bayer = "RGGB"
black_level = 0
lens_range = [0, 1023]

[layout]
sensor = [640, 360]
tile = [8, 8]
left = [[0, 0]]
right = [[1, 1]]
"""


def find_entity_node(name):
    graphs = map(read_graph, list_media_paths())
    return next(e.node for graph in graphs for e in graph.entities if e.name == name)


def find_vimc_source():
    return next(source for source in list_media_sources() if source.sensor.name == "Sensor A")


@pytest.fixture(scope="session")
def module_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "bars.toml"
    path.write_text(MODULE)
    return path


@pytest.fixture
def vivid(module_file):
    return CameraSettings(
        module=str(module_file), device=str(find_entity_node("vivid-000-vid-cap"))
    )


@pytest.fixture
def vimc(module_file):
    # The sensor also feeds a debayer, whose output the scaler behind it is not set up for.
    graph = find_vimc_source().graph
    with DeviceNode(graph.path) as media:
        set_link(media, next(k for k in graph.links if k.source.entity.name == "Debayer A"), False)
    return CameraSettings(module=str(module_file), device=str(find_vimc_source().sensor.node))


@pytest.fixture(params=["vivid", "vimc"])
def camera(request):
    with open_camera(request.getfixturevalue(request.param)) as camera:
        yield camera


@pytest.fixture
def lens(vimc):
    with open_lens(LensSettings(), vimc) as lens:
        yield lens


class TestCamera(CameraContract):
    pass


class TestLens(LensContract):
    pass


def test_bayer_sites_show_the_colour_bars(camera):
    with camera.capture() as frame:
        red, blue = frame.read_planes(FULL_FRAME)[:, 0, -1, 5::10]
        green = frame.read_image(FULL_FRAME)[-1, 10::20]
    # White, yellow, cyan, green, magenta, red, blue, black.
    is_bright = np.array([red, green, blue]) > 512
    assert is_bright.astype(int).tolist() == [
        [1, 1, 0, 0, 1, 1, 0, 0],
        [1, 1, 1, 1, 0, 0, 0, 0],
        [1, 0, 1, 0, 1, 0, 1, 0],
    ]


def test_timestamps_are_on_the_monotonic_clock(camera):
    with camera.capture() as frame:
        assert abs(time.monotonic_ns() - frame.timestamp_ns) < 2e9


def test_a_caller_that_slept_gets_a_fresh_frame(vimc):
    with open_camera(vimc) as camera:
        time.sleep(2)
        request_ns = time.monotonic_ns()
        with camera.capture() as frame:
            assert frame.timestamp_ns > request_ns


def test_a_control_changes_the_streamed_pixels(vivid):
    with open_camera(vivid) as camera, DeviceNode(Path(vivid.device)) as node:

        def measure_mean_at(brightness):
            assert (
                node.set_clamped_control(v4l2.V4L2_CID_BRIGHTNESS, brightness, "set") == brightness
            )
            for _ in range(8):
                with camera.capture() as frame:
                    mean = frame.read_image(FULL_FRAME).mean()
            return mean

        assert measure_mean_at(64) < 0.8 * measure_mean_at(128)


def test_a_64_bit_control_is_read_whole(vivid):
    integer64 = (v4l2.V4L2_CID_USER_BASE | 0xF000) + 3
    with DeviceNode(Path(vivid.device)) as node:
        assert node.query_control(integer64).maximum == 2**63 - 1
        value = v4l2.v4l2_ext_control(id=integer64, value64=5 << 32 | 7)
        request = v4l2.v4l2_ext_controls(count=1)
        request.controls = type(request.controls)(value)
        node.ioctl(v4l2.VIDIOC_S_EXT_CTRLS, request, "set")
        assert node.get_control64(integer64) == 5 << 32 | 7


def test_a_size_that_the_driver_changes_is_refused(vivid, tmp_path):
    other = tmp_path / "other.toml"
    other.write_text(MODULE.replace("640, 360", "648, 368"))
    with pytest.raises(InputError, match="delivers 640x360"):
        open_camera(vivid.model_copy(update={"module": str(other)}))


def test_a_flip_left_by_another_program_is_cleared(vimc):
    with DeviceNode(Path(vimc.device)) as sensor:
        sensor.set_control(v4l2.V4L2_CID_HFLIP, 1, "flip")
        with open_camera(vimc) as camera, camera.capture() as frame:
            assert frame.read_image(FULL_FRAME)[-1, 10] > 512
        assert sensor.get_control(v4l2.V4L2_CID_HFLIP) == 0


def test_the_lens_is_found_by_its_link_and_detects_a_move_by_another_program(lens):
    assert Path(lens.name) == find_entity_node("Lens A")
    lens.move(300)
    with DeviceNode(Path(lens.name)) as other:
        assert other.get_control(v4l2.V4L2_CID_FOCUS_ABSOLUTE) == 300
        other.set_control(v4l2.V4L2_CID_FOCUS_ABSOLUTE, 5, "move")
    with pytest.raises(DeviceError, match="from 300 to 5"):
        lens.check()


def test_a_media_link_can_be_turned_off_and_on():
    path = find_vimc_source().graph.path

    def find_link():
        return next(link for link in read_graph(path).links if not link.is_immutable)

    with DeviceNode(path) as media:
        for enabled in (False, True, False):
            set_link(media, find_link(), enabled)
            assert find_link().is_enabled == enabled


def test_a_camera_that_libcamera_has_locked_is_reported_with_its_holder(vimc):
    def hold_lock(locked):
        with find_vimc_source().graph.path.open("r+b", buffering=0) as media:
            fcntl.lockf(media, fcntl.LOCK_EX)
            locked.set()
            time.sleep(60)

    context = multiprocessing.get_context("fork")
    locked = context.Event()
    holder = context.Process(target=hold_lock, args=(locked,))
    holder.start()
    try:
        assert locked.wait(30)
        with pytest.raises(DeviceError, match=f"in use by process {holder.pid}"):
            open_camera(vimc)
    finally:
        holder.kill()
        holder.join()


class LibcameraLikeOwner:
    """Streams a metadata node as libcamera streams embedded data, recording each frame's bytes.

    It exports twelve buffers, imports them as dma-bufs, and requeues each one after `HOLD_S`.
    """

    BUFFER_COUNT, SLOT_COUNT, HOLD_S = 12, 32, 0.1
    TYPE = v4l2.V4L2_BUF_TYPE_META_CAPTURE

    def __init__(self, path):
        self.frames = queue.Queue()
        self._node, self._is_running = DeviceNode(path), True
        self._request_buffers(self.BUFFER_COUNT, v4l2.V4L2_MEMORY_MMAP)
        self._descriptors = [
            self._node.ioctl(
                v4l2.VIDIOC_EXPBUF,
                v4l2.v4l2_exportbuffer(self.TYPE, index, flags=os.O_RDWR),
                "export",
            ).fd
            for index in range(self.BUFFER_COUNT)
        ]
        self._request_buffers(0, v4l2.V4L2_MEMORY_MMAP)
        self._request_buffers(self.SLOT_COUNT, v4l2.V4L2_MEMORY_DMABUF)
        for index in range(self.BUFFER_COUNT):
            self._queue_buffer(index)
        self._node.ioctl(v4l2.VIDIOC_STREAMON, c_int(self.TYPE), "start")
        self._thread = threading.Thread(target=self._recycle_buffers)
        self._thread.start()

    def close(self):
        self._is_running = False
        self._thread.join()
        self._node.close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _request_buffers(self, count, memory):
        request = v4l2.v4l2_requestbuffers(count, self.TYPE, memory)
        self._node.ioctl(v4l2.VIDIOC_REQBUFS, request, "allocate")

    def _queue_buffer(self, index):
        buffer = v4l2.v4l2_buffer(index=index, type=self.TYPE, memory=v4l2.V4L2_MEMORY_DMABUF)
        buffer.m.fd = self._descriptors[index]
        self._node.ioctl(v4l2.VIDIOC_QBUF, buffer, "queue")

    def _recycle_buffers(self):
        while self._is_running:
            self._node.wait_for_buffer(1)
            request = v4l2.v4l2_buffer(type=self.TYPE, memory=v4l2.V4L2_MEMORY_DMABUF)
            if buffer := self._node.try_ioctl(
                v4l2.VIDIOC_DQBUF, request, "dequeue", (errno.EAGAIN,)
            ):
                data = read_dma_buffer(buffer.m.fd, buffer.length, slice(buffer.bytesused))
                time.sleep(self.HOLD_S)
                self._queue_buffer(buffer.index)
                self.frames.put((get_timestamp_ns(buffer), data))


def test_another_handle_reads_each_frames_dma_buffer_after_it_is_requeued():
    path, frame_ns = find_entity_node("vivid-000-meta-cap"), 200_000_000
    with SharedBufferReader(path) as reader:
        assert reader.read_buffer(time.monotonic_ns(), frame_ns, slice(None)) is None
        # The second session has new buffers, as after `configure`.
        for _ in range(2):
            with closing(LibcameraLikeOwner(path)) as owner:
                frames, read_count = [], 0
                for _ in range(30):
                    timestamp_ns, expected = owner.frames.get(timeout=30)
                    frames.append((timestamp_ns, expected))
                    data = reader.read_buffer(timestamp_ns, frame_ns, slice(len(expected)))
                    assert data in (None, expected)
                    read_count += data is not None
                print(f"read {read_count} of {len(frames)} buffers")
                assert len({data for _, data in frames}) == len(frames)
                assert read_count >= 24
                # These buffers have been refilled since.
                for timestamp_ns, _ in frames[:-12]:
                    assert reader.read_buffer(timestamp_ns, frame_ns, slice(None)) is None
