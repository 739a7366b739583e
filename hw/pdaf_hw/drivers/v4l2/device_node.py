"""An open device node: its ioctls, controls and lock, with failures as `DeviceError`."""

import errno
import fcntl
import mmap
import os
import select
from ctypes import Structure, c_int, pointer
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import videodev2 as v4l2

from pdaf_hw.devices import Resource
from pdaf_hw.drivers.v4l2 import abi
from pdaf_hw.errors import DeviceError

ArgumentT = TypeVar("ArgumentT", bound=Structure | c_int)

UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOTTY)
HINTS = {
    errno.EACCES: "add your user to the video group",
    errno.EBUSY: "stop the other program that uses the camera",
    errno.ENOMEM: "choose a smaller mode, or raise the CMA size in config.txt",
}


class NodeError(DeviceError):
    """A failed system call on a device node. `code` is its errno."""

    def __init__(self, path: Path, action: str, code: int | None):
        reason = os.strerror(code or errno.EIO).lower()
        super().__init__(f"{path}: cannot {action}: {reason}", HINTS.get(code or 0))
        self.code = code


@dataclass(frozen=True)
class ControlRange:
    minimum: int
    maximum: int
    step: int
    is_writable: bool
    default: int = 0

    def clamp_value(self, value: float) -> int:
        """Return the valid control value nearest to `value`."""
        steps = round((value - self.minimum) / self.step)
        last = (self.maximum - self.minimum) // self.step
        return self.minimum + min(max(steps, 0), last) * self.step


class DeviceNode(Resource):
    """A non-blocking handle on `path`. Every method raises `DeviceError` on failure."""

    def __init__(self, path: Path):
        self.path = path
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            raise NodeError(path, "open", error.errno) from None

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def ioctl(self, request: int, argument: ArgumentT, action: str) -> ArgumentT:
        """Return `argument` as the driver modified it. `action` completes "cannot ..."."""
        if self._fd < 0:
            raise DeviceError(f"{self.path} is closed")
        try:
            # videodev2's numbers are signed.
            fcntl.ioctl(self._fd, request & 0xFFFFFFFF, argument)
        except OSError as error:
            raise NodeError(self.path, action, error.errno) from None
        return argument

    def try_ioctl(
        self,
        request: int,
        argument: ArgumentT,
        action: str,
        ignored_errnos: tuple[int, ...] = UNSUPPORTED_ERRNOS,
    ) -> ArgumentT | None:
        """As `ioctl`, but return None if the driver fails with one of `ignored_errnos`."""
        try:
            return self.ioctl(request, argument, action)
        except NodeError as error:
            if error.code in ignored_errnos:
                return None
            raise

    def acquire_lock(self) -> None:
        """Lock the node until it is closed, with the lock that libcamera uses."""
        # Unlike lockf's, this kind survives the process closing another handle on the node.
        request = bytes(abi.flock(l_type=fcntl.F_WRLCK))
        try:
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            reply = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, request)
            pid = abi.flock.from_buffer_copy(reply).l_pid
            holder = f"process {pid}" if pid > 0 else "another pdaf command or the daemon"
            raise DeviceError(f"{self.path} is in use by {holder}", "stop that first") from None

    def map_buffer(self, offset: int, length: int) -> mmap.mmap:
        """Map a driver-allocated buffer read-only."""
        try:
            return mmap.mmap(self._fd, length, prot=mmap.PROT_READ, offset=offset)
        except OSError as error:
            raise NodeError(self.path, "map a buffer", error.errno) from None

    def wait_for_buffer(self, timeout_s: float) -> None:
        """Block until a buffer can be dequeued, or for `timeout_s`."""
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        poller.poll(max(timeout_s, 0) * 1000)

    def query_control(self, control: int) -> ControlRange | None:
        """Return the range of `control`, or None if the driver lacks it."""
        query = v4l2.v4l2_query_ext_ctrl(id=control)
        if not self.try_ioctl(v4l2.VIDIOC_QUERY_EXT_CTRL, query, "query a control"):
            return None
        is_writable = not query.flags & v4l2.V4L2_CTRL_FLAG_READ_ONLY
        return ControlRange(
            query.minimum, query.maximum, query.step or 1, is_writable, query.default_value
        )

    def get_control(self, control: int) -> int:
        reply = self.ioctl(v4l2.VIDIOC_G_CTRL, v4l2.v4l2_control(id=control), "read a control")
        return int(reply.value)

    def get_control64(self, control: int) -> int:
        value = v4l2.v4l2_ext_control(id=control)
        request = v4l2.v4l2_ext_controls(count=1, controls=pointer(value))
        self.ioctl(v4l2.VIDIOC_G_EXT_CTRLS, request, "read a control")
        return int(value.value64)

    def set_control(self, control: int, value: int, action: str) -> None:
        self.ioctl(v4l2.VIDIOC_S_CTRL, v4l2.v4l2_control(id=control, value=value), action)

    def set_clamped_control(self, control: int, value: float, action: str) -> int | None:
        """Set the valid value nearest to `value`. Returns the result; None without the control."""
        limits = self.query_control(control)
        if limits is None:
            return None
        if limits.is_writable:
            self.set_control(control, limits.clamp_value(value), action)
        return self.get_control(control)


def read_dma_buffer(descriptor: int, length: int, byte_range: slice) -> bytes | None:
    """Copy `byte_range` of a dma-buf of `length` bytes. Returns None if `descriptor` is not one."""

    def synchronise_cache(phase: int) -> None:
        request = abi.dma_buf_sync(abi.DMA_BUF_SYNC_READ | phase)
        fcntl.ioctl(descriptor, abi.DMA_BUF_IOCTL_SYNC, request)

    try:
        synchronise_cache(abi.DMA_BUF_SYNC_START)
        try:
            with mmap.mmap(descriptor, length, prot=mmap.PROT_READ) as mapping:
                return mapping[byte_range]
        finally:
            synchronise_cache(abi.DMA_BUF_SYNC_END)
    except (OSError, ValueError):
        return None
