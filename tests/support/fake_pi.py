"""A Raspberry Pi's camera drivers, faked at the ioctl, on a virtual clock.

Nodes are regular files, so opening, locking and mapping them is real. The rules are those of
bcm2835-unicam.c, rp1_cfe/cfe.c and csi2.c, and imx708.c in Raspberry Pi's kernel. The board
starts as libcamera leaves it: flipped, in HDR, and on a Pi 5 linked to the ISP's front end.
"""

import errno
import fcntl
import mmap
import os
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import videodev2 as v4l2
from support.modules import SIZE

from pdaf_hw.drivers.v4l2 import abi, camera, device_node, exposure, media

SENSOR_DATA = 0x7002
BRIDGE = 0x5002
BAYER_ORDERS = ("RGGB", "GRBG", "GBRG", "BGGR")
"""Unflipped, mirrored, upside down, and both."""
HFLIP, VFLIP, HDR = v4l2.V4L2_CID_HFLIP, v4l2.V4L2_CID_VFLIP, v4l2.V4L2_CID_WIDE_DYNAMIC_RANGE
EXPOSURE, GAIN = v4l2.V4L2_CID_EXPOSURE, v4l2.V4L2_CID_ANALOGUE_GAIN
DIGITAL_GAIN, TEST_PATTERN = v4l2.V4L2_CID_DIGITAL_GAIN, v4l2.V4L2_CID_TEST_PATTERN
FOCUS = v4l2.V4L2_CID_FOCUS_ABSOLUTE
IOCTLS = {
    number & 0xFFFFFFFF: name.lower()
    for source in (v4l2, abi)
    for name, number in vars(source).items()
    if name.startswith(("VIDIOC_", "MEDIA_IOC_", "DMA_BUF_IOCTL_"))
}


def raise_errno(code):
    raise OSError(code, os.strerror(code))


def align_size(size, alignment):
    return -(-size // alignment) * alignment


def open_anonymous_file(size_bytes):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(size_bytes)
        return os.dup(file.fileno())


def set_timestamp(buffer, timestamp_ns):
    buffer.timestamp.tv_sec, buffer.timestamp.tv_usec = divmod(timestamp_ns // 1000, 10**6)


def pack_raw10(pixels, stride):
    groups = pixels.reshape(len(pixels), -1, 4)
    packed = np.empty((*groups.shape[:2], 5), np.uint8)
    packed[..., :4] = groups >> 2
    packed[..., 4] = sum((groups[..., index] & 3) << 2 * index for index in range(4))
    rows = packed.reshape(len(pixels), -1)
    return np.pad(rows, ((0, 0), (0, stride - rows.shape[1]))).tobytes()


@dataclass
class SensorModel:
    name: str
    modes: dict
    """Size: (crop, line length in pixels, pixel rate)."""
    embedded_bytes: int = 0
    lens_maximum: int | None = 1023


IMX708 = SensorModel(
    "imx708",
    {
        (4608, 2592): ((0, 0, 4608, 2592), 15648, 595_200_000),
        (2304, 1296): ((0, 0, 4608, 2592), 7824, 585_600_000),
        (1536, 864): ((768, 432, 3072, 1728), 5216, 566_400_000),
    },
    embedded_bytes=28800,
)
TINY = SensorModel("tiny 10-001a", {SIZE: ((0, 0, *SIZE), 1000, 100_000_000)}, embedded_bytes=4000)
IMX519 = SensorModel(
    "imx519 10-001a", {(2328, 1748): ((0, 0, 4656, 3496), 6512, 426_666_667)}, 17460, 4095
)


@dataclass
class Control:
    value: int
    minimum: int
    maximum: int
    step: int = 1
    read_only: bool = False
    default: int = 0


@dataclass(eq=False)
class Entity:
    name: str
    function: int
    pads: int
    controls: dict = field(default_factory=dict)

    def vidioc_query_ext_ctrl(self, query):
        control = self.controls.get(query.id) or raise_errno(errno.EINVAL)
        query.minimum, query.maximum, query.step = control.minimum, control.maximum, control.step
        query.default_value = control.default
        query.flags = v4l2.V4L2_CTRL_FLAG_READ_ONLY * control.read_only

    def vidioc_g_ctrl(self, request):
        if request.id == v4l2.V4L2_CID_PIXEL_RATE:
            raise_errno(errno.EINVAL)  # It has 64 bits.
        request.value = self.controls[request.id].value

    def vidioc_g_ext_ctrls(self, request):
        request.controls[0].value64 = self.controls[request.controls[0].id].value

    def vidioc_s_ctrl(self, request):
        control = self.controls.get(request.id) or raise_errno(errno.EINVAL)
        if control.read_only:
            raise_errno(errno.EACCES)
        control.value = min(max(request.value, control.minimum), control.maximum)


class Sensor(Entity):
    ARRAY_ORIGIN = (16, 24)

    def __init__(self, model):
        super().__init__(model.name, abi.MEDIA_ENT_F_CAM_SENSOR, 2 if model.embedded_bytes else 1)
        self.model = model
        self.streaming = False
        self.controls = {flag: Control(1, 0, 1) for flag in (HFLIP, VFLIP, HDR)}
        self.controls |= {GAIN: Control(112, 112, 960), EXPOSURE: Control(100, 4, 100, 2)}
        self.controls[DIGITAL_GAIN] = Control(2048, 0, 4096, default=1024)
        self.controls[TEST_PATTERN] = Control(1, 0, 4)
        self._set_mode(next(iter(model.modes)))

    def _set_mode(self, size):
        self.size = size
        self.crop, line_pixels, rate = self.model.modes[size]
        self.line_ns = line_pixels * 1e9 / rate
        blank = line_pixels - size[0]
        self.controls[v4l2.V4L2_CID_HBLANK] = Control(blank, blank, blank, read_only=True)
        self.controls[v4l2.V4L2_CID_PIXEL_RATE] = Control(rate, rate, rate, read_only=True)
        self.controls[v4l2.V4L2_CID_VBLANK] = Control(58, 40, 8_000_000)

    @property
    def frame_ns(self):
        return round((self.size[1] + self.controls[v4l2.V4L2_CID_VBLANK].value) * self.line_ns)

    @property
    def flips(self):
        return self.controls[HFLIP].value, self.controls[VFLIP].value

    def get_format(self, pad):
        if pad:
            return self.model.embedded_bytes, 1, SENSOR_DATA
        return *self.size, abi.BUS_CODES[f"S{BAYER_ORDERS[self.flips[0] + 2 * self.flips[1]]}10"]

    def vidioc_s_ctrl(self, request):
        if self.streaming and request.id in (HFLIP, VFLIP, HDR):
            raise_errno(errno.EBUSY)
        super().vidioc_s_ctrl(request)
        self.controls[EXPOSURE].maximum = round(self.frame_ns / self.line_ns) - 48

    def vidioc_subdev_g_fmt(self, request):
        fmt = request.format
        fmt.width, fmt.height, fmt.code = self.get_format(request.pad)

    def vidioc_subdev_s_fmt(self, request):
        requested = np.array([request.format.width, request.format.height])
        sizes = list(self.model.modes)[: 1 if self.controls[HDR].value else None]
        if request.pad == 0:
            self._set_mode(min(sizes, key=lambda size: np.abs(size - requested).sum()))
        self.vidioc_subdev_g_fmt(request)

    def vidioc_subdev_g_selection(self, request):
        x, y, request.r.width, request.r.height = self.crop
        if request.target != v4l2.V4L2_SEL_TGT_CROP:
            x = y = 0
        request.r.left, request.r.top = x + self.ARRAY_ORIGIN[0], y + self.ARRAY_ORIGIN[1]


class Vcm(Entity):
    """As in the control framework, a write of the cached value does not reach the chip."""

    def __init__(self, max_code):
        controls = {FOCUS: Control(480, 0, max_code)}
        super().__init__("dw9807 10-000c", abi.MEDIA_ENT_F_LENS, 0, controls)
        self.writes = [(0, 480)]
        """(monotonic time in ns, code) of each I2C write."""
        self.is_ack_lost = False

    def vidioc_s_ctrl(self, request):
        if request.value != self.controls[FOCUS].value:
            self.writes.append((time.monotonic_ns(), request.value))
            if self.is_ack_lost:
                raise_errno(errno.EIO)
        super().vidioc_s_ctrl(request)

    def get_code_at(self, time_ns):
        return next(code for write_ns, code in reversed(self.writes) if write_ns <= time_ns)


class DmaBuffer:
    """A buffer that libcamera has imported. It has a timestamp from frame start until requeued."""

    def __init__(self, kernel, size_bytes):
        self.fd, self.size_bytes, self.timestamp_ns = open_anonymous_file(size_bytes), size_bytes, 0
        self.timestamp_queried = threading.Event()
        kernel.register_file(self.fd, self)

    def dma_buf_ioctl_sync(self, _):
        pass

    def __del__(self):
        os.close(self.fd)


class Csi2(Entity):
    def __init__(self):
        super().__init__("csi2", BRIDGE, 8)
        image = (640, 480, abi.BUS_CODES["SRGGB10"])
        self.formats = [image, (16384, 1, SENSOR_DATA), image, image] * 2
        self.fields = [v4l2.V4L2_FIELD_NONE] * 8

    def get_format(self, pad):
        return self.formats[pad]

    def vidioc_subdev_g_fmt(self, request):
        fmt = request.format
        (fmt.width, fmt.height, fmt.code), fmt.field = self.formats[request.pad], 1

    def vidioc_subdev_s_fmt(self, request):
        if request.pad < 4:
            fmt = request.format
            self.formats[request.pad :: 4] = [(fmt.width, fmt.height, fmt.code)] * 2
            self.fields[request.pad] = fmt.field


class Video(Entity):
    def __init__(self, board, name, buffer_type):
        super().__init__(name, abi.MEDIA_ENT_F_IO_V4L, 1)
        self.board, self.type = board, buffer_type
        self.streaming = False
        self.count = self.size_bytes = 0
        self.queued, self.completed = deque(), deque()
        self.pix = None
        self.dma_buffers = []

    def vidioc_querycap(self, capability):
        capability.device_caps = v4l2.V4L2_CAP_VIDEO_CAPTURE | v4l2.V4L2_CAP_STREAMING
        capability.device_caps |= v4l2.V4L2_CAP_IO_MC

    def vidioc_s_fmt(self, request):
        if self.count:
            raise_errno(errno.EBUSY)
        if request.type != self.type:
            raise_errno(errno.EINVAL)
        if self.type == v4l2.V4L2_BUF_TYPE_META_CAPTURE:
            meta = request.fmt.meta
            meta.buffersize = self.size_bytes = align_size(
                meta.buffersize, 16 if self.board.csi2 else 1
            )
            return
        pix = request.fmt.pix
        pix.bytesperline = align_size(pix.width * 10 // 8, 16 if self.board.csi2 else 32)
        self.size_bytes = pix.sizeimage = pix.bytesperline * pix.height
        self.pix = type(pix).from_buffer_copy(pix)

    def is_format_valid(self, sent):
        if self.type == v4l2.V4L2_BUF_TYPE_META_CAPTURE:
            return bool(self.board.csi2) or sent == (self.size_bytes, 1, SENSOR_DATA)
        name = next(name for name, code in abi.BUS_CODES.items() if code == sent[2])
        fourcc = getattr(v4l2, f"V4L2_PIX_FMT_{name}P")
        return (self.pix.width, self.pix.height, self.pix.pixelformat) == (*sent[:2], fourcc)

    def _get_offset(self, index):
        return index * align_size(self.size_bytes, mmap.PAGESIZE)

    def vidioc_reqbufs(self, request):
        if self.streaming:
            raise_errno(errno.EBUSY)
        self.count = request.count
        if self.count:
            os.truncate(self.path, self._get_offset(self.count))

    def vidioc_querybuf(self, buffer):
        if buffer.index < self.count:
            buffer.memory = v4l2.V4L2_MEMORY_MMAP
            buffer.m.offset, buffer.length = self._get_offset(buffer.index), self.size_bytes
            return
        buffers = self.dma_buffers
        if not buffers or buffer.index >= 32:
            raise_errno(errno.EINVAL)
        buffer.memory = v4l2.V4L2_MEMORY_DMABUF
        if buffer.index < len(buffers):
            imported = buffers[buffer.index]
            buffer.m.fd, buffer.length = imported.fd, imported.size_bytes
            set_timestamp(buffer, timestamp_ns := imported.timestamp_ns)
            if timestamp_ns:
                imported.timestamp_queried.set()

    def vidioc_qbuf(self, buffer):
        if buffer.index in (*self.queued, *(entry[0] for entry in self.completed)):
            raise AssertionError("a buffer was queued twice")
        self.queued.append(buffer.index)

    def vidioc_dqbuf(self, buffer):
        if not self.streaming:
            raise_errno(errno.EINVAL)
        if not self.completed:
            raise_errno(errno.EAGAIN)
        buffer.index, buffer.sequence, timestamp_ns, buffer.flags = self.completed.popleft()
        set_timestamp(buffer, timestamp_ns)
        buffer.bytesused = self.size_bytes

    def vidioc_streamon(self, _):
        self.board.validate_links(self)
        self.streaming = True
        self.board.start_sensor_if_ready(self)

    def vidioc_streamoff(self, _):
        self.streaming = self.board.sensor.streaming = False
        self.queued.clear()
        self.completed.clear()

    def fill_buffer(self, content, flags):
        index = self.queued.popleft()
        with self.path.open("r+b") as file:
            file.seek(self._get_offset(index))
            file.write(content[: self.size_bytes])
        self.completed.append((index, self.board.sequence, self.board.frame_start_ns, flags))


class Board:
    """One receiver with its sensor. Set `render_image` and `grid_line` to define its frames."""

    def __init__(self, kernel, receiver, model):
        self.kernel = kernel
        self.sensor = Sensor(model)
        self.csi2 = Csi2() if receiver == "rp1-cfe" else None
        names = ("csi2_ch0" if self.csi2 else "image", "embedded")
        self.image = Video(self, f"{receiver}-{names[0]}", v4l2.V4L2_BUF_TYPE_VIDEO_CAPTURE)
        self.embedded = Video(self, f"{receiver}-{names[1]}", v4l2.V4L2_BUF_TYPE_META_CAPTURE)
        self.lens = None
        if model.lens_maximum:
            self.lens = Vcm(model.lens_maximum)
        self.links = self._make_links()
        linked = [end[0] for link in self.links for end in link]
        self.entities = list(dict.fromkeys(linked + ([self.lens] if self.lens else [])))
        for entity in self.entities:
            kernel.add_node(entity, "video" if isinstance(entity, Video) else "v4l-subdev")
        kernel.add_node(self, "media")

        self.render_image = lambda size: np.full(size[::-1], 240, np.uint16)
        """Unflipped digital numbers at 10 ms and the lowest gain."""
        self.grid_line = lambda: bytes(10) + bytes.fromhex("0c9f6c0000") * 192
        self.line_alignment = 1 if self.csi2 else 16
        self.buffer_flags = {self.image: 0, self.embedded: 0}
        self.lose_embedded = self.is_silent = False
        self.sequence = -1
        self.frame_start_ns = 0
        self.exposed_ns = {}
        self._pipeline = deque()
        self._packed = (None, None, b"")

    def _make_links(self):
        fixed = abi.MEDIA_LNK_FL_ENABLED | abi.MEDIA_LNK_FL_IMMUTABLE
        pads = range(self.sensor.pads)
        if not self.csi2:
            nodes = (self.image, self.embedded)
            return {((self.sensor, pad), (nodes[pad], 0)): fixed for pad in pads}
        front_end = Entity("pisp-fe", 0x4004, 5)
        statistics = Video(self, "rp1-cfe-fe_stats", v4l2.V4L2_BUF_TYPE_META_CAPTURE)
        return {((self.sensor, pad), (self.csi2, pad)): fixed for pad in pads} | {
            ((self.csi2, 4), (self.image, 0)): 0,
            ((self.csi2, 4), (front_end, 0)): 1,
            ((self.csi2, 5), (self.embedded, 0)): 1,
            ((front_end, 4), (statistics, 0)): 1,
        }

    def media_ioc_g_topology(self, topology):
        ids = {entity: 1 + index for index, entity in enumerate(self.entities)}
        pads = [(entity, index) for entity in ids for index in range(entity.pads)]
        pad_ids = {pad: 100 + index for index, pad in enumerate(pads)}
        links = [(pad_ids[a], pad_ids[b], flags) for (a, b), flags in self.links.items()]
        links += [(200 + number, number, 1 << 28 | 3) for number in ids.values()]
        if self.lens:
            links.append((ids[self.sensor], ids[self.lens], 2 << 28 | 3))
        tables = {
            "entities": [abi.media_v2_entity(ids[e], e.name.encode(), e.function) for e in ids],
            "interfaces": [abi.media_v2_interface(200 + ids[e], raw=e.number) for e in ids],
            "pads": [abi.media_v2_pad(pad_ids[pad], ids[pad[0]], 0, pad[1]) for pad in pads],
            "links": [abi.media_v2_link(0, *link) for link in links],
        }
        for name, rows in tables.items():
            setattr(topology, f"num_{name}", len(rows))
            if address := getattr(topology, f"ptr_{name}"):
                (type(rows[0]) * len(rows)).from_address(address)[:] = rows

    def media_ioc_setup_link(self, link):
        key = tuple((self.entities[end.entity - 1], end.index) for end in (link.source, link.sink))
        if self.links.get(key, abi.MEDIA_LNK_FL_IMMUTABLE) & abi.MEDIA_LNK_FL_IMMUTABLE:
            raise_errno(errno.EINVAL)
        self.links[key] = link.flags

    def _list_enabled_links(self):
        return [link for link, flags in self.links.items() if flags & abi.MEDIA_LNK_FL_ENABLED]

    def validate_links(self, video):
        if video not in [sink for _, (sink, _) in self._list_enabled_links()]:
            raise_errno(errno.EINVAL)
        for (source, source_pad), (sink, sink_pad) in self._list_enabled_links():
            if sink.name == "pisp-fe":
                raise_errno(errno.EINVAL)  # The front end needs its configuration node.
            if sink is self.csi2 and (
                source.get_format(source_pad) != sink.get_format(sink_pad)
                or sink.fields[sink_pad] != 1
            ):
                raise_errno(errno.EPIPE)
            if sink is video and not video.is_format_valid(source.get_format(source_pad)):
                raise_errno(errno.EINVAL)

    def start_sensor_if_ready(self, video):
        if self.csi2:
            nodes = [sink for _, (sink, _) in self._list_enabled_links() if isinstance(sink, Video)]
            self._capturing = nodes if all(node.streaming for node in nodes) else []
        elif video is self.image:
            self._capturing = [node for node in (self.image, self.embedded) if node.streaming]
        else:
            return
        self.sensor.streaming = bool(self._capturing)
        self._pipeline = deque([self._get_exposure()] * 2)

    def _get_exposure(self):
        controls = self.sensor.controls
        return controls[EXPOSURE].value * self.sensor.line_ns, 1024 / (1024 - controls[GAIN].value)

    def run_frames(self, frame_count=1):
        """Advance time. A setting takes effect in the third frame to finish after it."""
        for _ in range(frame_count):
            self.frame_start_ns = self.kernel.now_ns
            self.kernel.now_ns += self.sensor.frame_ns
            self.sequence += 1
            self._pipeline.append(self._get_exposure())
            self.exposed_ns[self.sequence], gain = self._pipeline.popleft()
            ready = [node for node in self._capturing if node.queued]
            if self.csi2 and ready != self._capturing:
                continue
            if self.embedded in ready and not self.lose_embedded:
                content = self.make_embedded_data(self.sensor.size[0], self.grid_line())
                self.embedded.fill_buffer(content, self.buffer_flags[self.embedded])
            if self.image in ready:
                scale = self.exposed_ns[self.sequence] / 10e6 * gain * (1024 - 112) / 1024
                self.image.fill_buffer(self._pack_frame(scale), self.buffer_flags[self.image])

    def make_embedded_data(self, frame_width, grid_line):
        line_bytes = frame_width * 10 // 8
        registers = b"\x0a\xaa".ljust(line_bytes, b"\x07")
        return registers.ljust(align_size(line_bytes, self.line_alignment), b"\0") * 2 + grid_line

    def _pack_frame(self, scale):
        if self._packed[:2] != (self.render_image, scale):
            levels = (self.render_image(self.sensor.size) - np.float32(64)) * np.float32(
                scale
            ) + 64.5
            flipped = [axis for axis, flip in zip((1, 0), self.sensor.flips, strict=True) if flip]
            pixels = np.flip(levels.clip(0, 1023).astype(np.uint16), flipped)
            self._packed = self.render_image, scale, pack_raw10(pixels, self.image.pix.bytesperline)
        return self._packed[2]


class FakeKernel:
    def __init__(self, directory, monkeypatch):
        self.dev, self._sys = directory / "dev", directory / "sys"
        self.dev.mkdir()
        self._sys.mkdir()
        self.now_ns = 10**12
        self.is_realtime = self.is_unplugged = False
        self._by_inode = {}
        clock = SimpleNamespace(monotonic_ns=lambda: self.now_ns, monotonic=self._get_time_s)
        monkeypatch.setattr(media, "DEV", self.dev)
        monkeypatch.setattr(media, "CHARACTER_DEVICES", self._sys)
        monkeypatch.setattr(camera, "time", clock)
        monkeypatch.setattr(exposure, "time", clock)
        monkeypatch.setattr(
            device_node, "fcntl", SimpleNamespace(**vars(fcntl) | {"ioctl": self._ioctl})
        )
        monkeypatch.setattr(
            device_node.DeviceNode,
            "wait_for_buffer",
            lambda opened, s: self._wait_for_buffer(opened.path, s),
        )

    def run_in_real_time(self):
        """For code that compares frames' timestamps with its own clock."""
        self.is_realtime, self.now_ns = True, time.monotonic_ns()

    def attach_camera(self, receiver, model):
        return Board(self, receiver, model)

    def add_node(self, device, prefix):
        device.path = self.dev / f"{prefix}{len(list(self.dev.glob(prefix + '*')))}"
        device.path.touch()
        device.number = (81, len(self._by_inode))
        (self._sys / f"81:{device.number[1]}").symlink_to(f"../devices/{device.path.name}")
        self.register_file(device.path, device)

    def register_file(self, file, device):
        status = os.stat(file)  # noqa: PTH116
        self._by_inode[status.st_dev, status.st_ino] = device

    def _get_device(self, file):
        status = os.stat(file)  # noqa: PTH116
        return self._by_inode.get((status.st_dev, status.st_ino))

    def _get_time_s(self):
        return self.now_ns / 1e9

    def _ioctl(self, fd, request, argument):
        if self.is_unplugged:
            raise_errno(errno.ENODEV)
        device = self._get_device(fd)
        (getattr(device, IOCTLS[request & 0xFFFFFFFF], None) or raise_errno(errno.ENOTTY))(argument)

    def _wait_for_buffer(self, path, timeout_s):
        board = self._get_device(path).board
        if self.is_realtime:
            self.now_ns = time.monotonic_ns()
            time.sleep(min(timeout_s, board.sensor.frame_ns / 1e9))
        if (
            board.sensor.streaming
            and not board.is_silent
            and timeout_s * 1e9 > board.sensor.frame_ns
        ):
            board.run_frames()
        else:
            self.now_ns += round(timeout_s * 1e9) + 1000
