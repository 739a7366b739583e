"""One capture node's queue of memory-mapped buffers."""

import errno
import mmap
from contextlib import suppress
from ctypes import c_int
from dataclasses import dataclass
from typing import Any

import numpy as np
import videodev2 as v4l2

from pdaf_hw.devices import Resource
from pdaf_hw.drivers.v4l2.device_node import DeviceNode
from pdaf_hw.errors import DeviceError
from pdaf_hw.sensor.raw_buffer import Bytes


@dataclass(frozen=True)
class FilledBuffer:
    """A dequeued buffer, which must be requeued."""

    index: int
    sequence: int
    timestamp_ns: int
    """On the monotonic clock. A CSI-2 receiver records it when the first line arrives."""
    bytes_used: int
    is_corrupt: bool


def get_timestamp_ns(buffer: Any) -> int:
    """Return the timestamp of a `v4l2_buffer`; 0 if the driver has not set it."""
    return int(buffer.timestamp.tv_sec * 10**9 + buffer.timestamp.tv_usec * 1000)


class Stream(Resource):
    """The buffer queue of `node`. Every method but `close` raises `DeviceError` on failure."""

    def __init__(self, node: DeviceNode, buffer_type: int):
        self.node = node
        self._type = buffer_type
        self._maps: list[mmap.mmap] = []

    def start(self, buffer_count: int) -> None:
        """Allocate, map and queue `buffer_count` buffers, and start streaming."""
        for index in range(self._request_buffers(buffer_count)):
            buffer = self.node.ioctl(
                v4l2.VIDIOC_QUERYBUF, self._make_buffer(index), "query a buffer"
            )
            self._maps.append(self.node.map_buffer(buffer.m.offset, buffer.length))
            self.queue_buffer(index)
        self.node.ioctl(v4l2.VIDIOC_STREAMON, c_int(self._type), "start streaming")

    def queue_buffer(self, index: int) -> None:
        self.node.ioctl(v4l2.VIDIOC_QBUF, self._make_buffer(index), "queue a buffer")

    def dequeue_buffers(self) -> list[FilledBuffer]:
        """Return every completed buffer, oldest first, without blocking."""
        completed = []
        while buffer := self.node.try_ioctl(
            v4l2.VIDIOC_DQBUF,
            self._make_buffer(),
            "dequeue a frame",
            ignored_errnos=(errno.EAGAIN,),
        ):
            timestamp_ns = get_timestamp_ns(buffer)
            is_corrupt = bool(buffer.flags & v4l2.V4L2_BUF_FLAG_ERROR)
            completed.append(
                FilledBuffer(
                    buffer.index, buffer.sequence, timestamp_ns, buffer.bytesused, is_corrupt
                )
            )
        return completed

    def view_buffer(self, filled: FilledBuffer) -> Bytes:
        """Return a view of the payload, which is valid until the buffer is requeued."""
        return np.frombuffer(self._maps[filled.index], np.uint8, filled.bytes_used)

    def close(self) -> None:
        # Both ioctls fail on a disconnected camera, which has no buffers left to free.
        with suppress(DeviceError):
            self.node.ioctl(v4l2.VIDIOC_STREAMOFF, c_int(self._type), "stop streaming")
        while self._maps:
            # If a traceback still holds a view, the mapping is released with it.
            with suppress(BufferError):
                self._maps.pop().close()
        with suppress(DeviceError):
            self._request_buffers(0)

    def _request_buffers(self, count: int) -> int:
        request = v4l2.v4l2_requestbuffers(count, self._type, v4l2.V4L2_MEMORY_MMAP)
        return int(self.node.ioctl(v4l2.VIDIOC_REQBUFS, request, "allocate buffers").count)

    def _make_buffer(self, index: int = 0) -> Any:
        return v4l2.v4l2_buffer(index=index, type=self._type, memory=v4l2.V4L2_MEMORY_MMAP)
