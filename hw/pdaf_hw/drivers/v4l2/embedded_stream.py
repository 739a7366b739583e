"""The embedded-data stream of a camera that pdaf owns, matched to images by timestamp."""

import videodev2 as v4l2

from pdaf_hw.devices import PhaseGrid, Resource
from pdaf_hw.drivers.v4l2.device_node import DeviceNode
from pdaf_hw.drivers.v4l2.stream import Stream
from pdaf_hw.sensor.embedded_data import GridLocator

MATCH_TIMEOUT_S = 0.005
"""A frame's two buffers complete at the same frame end, but may have separate interrupts."""


class EmbeddedStream(Resource):
    """The phase grids that `node` captures. Every method but `close` raises `DeviceError`."""

    def __init__(self, node: DeviceNode, locator: GridLocator, buffer_count: int):
        self.keeps_buffers = False
        """Whether to copy each complete buffer to `latest_buffer`."""
        self.latest_buffer: bytes | None = None
        self._locator, self._buffer_count = locator, buffer_count
        self._data_by_timestamp: dict[int, bytes] = {}
        self._stream = Stream(node, v4l2.V4L2_BUF_TYPE_META_CAPTURE)

    def start(self) -> None:
        self._stream.start(self._buffer_count)

    def recycle_buffers(self) -> None:
        """Copy the grid's bytes out of every completed buffer, and requeue it."""
        for filled in self._stream.dequeue_buffers():
            view = self._stream.view_buffer(filled)
            data = b"" if filled.is_corrupt else view[self._locator.byte_range].tobytes()
            self._data_by_timestamp[filled.timestamp_ns] = data
            if self.keeps_buffers:
                self.latest_buffer = view.tobytes()
            self._stream.queue_buffer(filled.index)
        self._data_by_timestamp = dict(list(self._data_by_timestamp.items())[-self._buffer_count :])

    def pop_grid(self, timestamp_ns: int) -> PhaseGrid | None:
        """Return the grid of the image with `timestamp_ns`, or None if it is lost or invalid."""
        if timestamp_ns not in self._data_by_timestamp:
            self._stream.node.wait_for_buffer(MATCH_TIMEOUT_S)
            self.recycle_buffers()
        return self._locator.decode(self._data_by_timestamp.pop(timestamp_ns, b""))

    def close(self) -> None:
        self._stream.close()
