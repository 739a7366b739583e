"""Read-only access to the metadata buffers that libcamera streams in this process.

libcamera queues its embedded-data buffers as dma-bufs. Any handle on the node may call
`VIDIOC_QUERYBUF`, which reports each buffer's descriptor, and that descriptor is valid throughout
the process. The buffers are filled in rotation, so one keeps its content for about ten frames.

A buffer carries its frame's timestamp only from the frame's start until libcamera requeues it,
which is before the application receives the request. A thread therefore samples the queue once
per frame and records which index has which timestamp. A frame that it misses is located by
interpolation, if the samples on both sides agree with the rotation.
"""

import threading
import time
from pathlib import Path
from typing import Any

import videodev2 as v4l2

from pdaf_hw.devices import Resource
from pdaf_hw.drivers.v4l2.device_node import DeviceNode, read_dma_buffer
from pdaf_hw.drivers.v4l2.stream import get_timestamp_ns
from pdaf_hw.errors import DeviceError

MAX_BUFFER_COUNT = 32
REUSE_MARGIN_FRAMES = 2
"""A buffer is not read within this many frames of its next turn."""
TIMESTAMP_TOLERANCE_NS = 1_000_000
POLL_INTERVAL_S = 0.002
IDLE_TIMEOUT_S = 2.0
"""Sampling pauses when no buffer has been requested for this long."""


class SharedBufferReader(Resource):
    """Reads the metadata node at `path` while another handle in this process streams it.

    Raises `DeviceError` if the node cannot be opened.
    """

    def __init__(self, path: Path):
        self._node = DeviceNode(path)
        self._condition = threading.Condition()
        self._samples: list[tuple[int, int]] = []
        """(timestamp in ns, buffer index), sorted."""
        self._frame_ns = 0
        self._idle_time_s = time.monotonic() + IDLE_TIMEOUT_S
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_sampler, name="pdaf-embedded", daemon=True)
        self._thread.start()

    def read_buffer(self, timestamp_ns: int, frame_ns: int, byte_range: slice) -> bytes | None:
        """Return `byte_range` of the buffer of the completed frame with `timestamp_ns`.

        `frame_ns` is the frame period. Blocks for up to one period if the frame was not sampled.
        Returns None unless the buffer is identified and cannot have been refilled since.
        """
        try:
            index = self._find_index(timestamp_ns, frame_ns)
            if index is None or (buffer := self._query_buffer(index)) is None:
                return None
            data = read_dma_buffer(buffer.m.fd, buffer.length, byte_range)
            return data if self._is_intact(index, timestamp_ns, frame_ns) else None
        except DeviceError:
            return None

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join()
        self._node.close()

    def _find_index(self, timestamp_ns: int, frame_ns: int) -> int | None:
        earliest_ns = timestamp_ns - TIMESTAMP_TOLERANCE_NS
        with self._condition:
            is_idle = time.monotonic() >= self._idle_time_s
            self._frame_ns, self._idle_time_s = frame_ns, time.monotonic() + IDLE_TIMEOUT_S
            if is_idle:
                self._condition.notify_all()
            self._condition.wait_for(
                lambda: self._samples and self._samples[-1][0] >= earliest_ns, frame_ns / 1e9
            )
            earlier = [sample for sample in self._samples if sample[0] < earliest_ns]
            later = self._samples[len(earlier) :]
        if later and later[0][0] <= timestamp_ns + TIMESTAMP_TOLERANCE_NS:
            return later[0][1]
        if not (earlier and later):
            return None
        (start_ns, start_index), (end_ns, end_index) = earlier[-1], later[0]
        buffer_count = self._count_buffers()
        frame_count = round((end_ns - start_ns) / frame_ns)
        if not buffer_count or (end_index - start_index) % buffer_count != frame_count:
            return None
        offset = round((timestamp_ns - start_ns) / frame_ns)
        return (start_index + offset) % buffer_count if 0 < offset < frame_count else None

    def _is_intact(self, index: int, timestamp_ns: int, frame_ns: int) -> bool:
        """Test, after the copy, that buffer `index` still holds the frame of `timestamp_ns`."""
        if (buffer := self._query_buffer(index)) is None:
            return False
        if current_ns := get_timestamp_ns(buffer):
            return abs(current_ns - timestamp_ns) <= TIMESTAMP_TOLERANCE_NS
        with self._condition:
            latest_ns = timestamp_ns + TIMESTAMP_TOLERANCE_NS
            if any(time_ns > latest_ns and other == index for time_ns, other in self._samples):
                return False
        # The buffer's next turn is at least `age` frames away if that many others exist.
        age_frames = (time.monotonic_ns() - timestamp_ns) // frame_ns
        return self._query_buffer(age_frames + REUSE_MARGIN_FRAMES) is not None

    def _query_buffer(self, index: int) -> Any:
        """Return the `v4l2_buffer` at `index`, or None unless it is an imported dma-buf."""
        if not 0 <= index < MAX_BUFFER_COUNT:
            return None
        request = v4l2.v4l2_buffer(index=index, type=v4l2.V4L2_BUF_TYPE_META_CAPTURE)
        buffer = self._node.try_ioctl(v4l2.VIDIOC_QUERYBUF, request, "query a buffer")
        is_imported = buffer and buffer.memory == v4l2.V4L2_MEMORY_DMABUF and buffer.m.fd > 0
        return buffer if is_imported else None

    def _count_buffers(self) -> int:
        return next(i for i in range(MAX_BUFFER_COUNT + 1) if self._query_buffer(i) is None)

    def _run_sampler(self) -> None:
        index = 0
        while not self._is_closed:
            try:
                sample = self._find_new_sample(index)
            except DeviceError:
                sample = None
            with self._condition:
                delay_s = POLL_INTERVAL_S
                if sample:
                    self._samples = sorted([*self._samples, sample])[-MAX_BUFFER_COUNT:]
                    self._condition.notify_all()
                    index = sample[1] + 1
                    next_start_ns = sample[0] + self._frame_ns
                    delay_s += min(next_start_ns - time.monotonic_ns(), self._frame_ns) / 1e9
                if not self._is_closed:
                    self._condition.wait(delay_s if time.monotonic() < self._idle_time_s else None)

    def _find_new_sample(self, first_index: int) -> tuple[int, int] | None:
        """Scan the queue in rotation order from `first_index` for an unrecorded timestamp."""
        for indices in (range(first_index, MAX_BUFFER_COUNT), range(first_index)):
            for index in indices:
                if (buffer := self._query_buffer(index)) is None:
                    break
                sample = get_timestamp_ns(buffer), index
                is_current = not self._samples or sample[0] > self._samples[0][0]
                if sample[0] and is_current and sample not in self._samples:
                    return sample
        return None
