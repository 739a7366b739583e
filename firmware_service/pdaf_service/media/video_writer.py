"""The child process that encodes video and writes it to a file or the network.

FFmpeg runs here, not in the daemon, so that a stalled disk or server, a crash, or a call that
holds the interpreter lock cannot delay a focus frame. The process ends with its standard input,
so it completes the file even when the daemon is killed. On an error it prints one line and exits 1.
"""

import io
import ipaddress
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import av
import numpy as np
from av.filter import Graph

from pdaf_service.media.video_pipe import H264, READY_LINE, VideoRecord, WriterSetup, read_records

TIME_BASE = Fraction(1, 90_000)
NICE_INCREMENT = 10
ENCODER_THREAD_COUNT = 2
WRITE_TIMEOUT_S = 30
NETWORK_TIMEOUT_US = 5_000_000
MIN_FREE_BYTES = 64_000_000
"""Left on the file system for the flight recorder, stills and the operating system."""
MAX_TIMESTAMP_GAP_NS = 10**9
"""A longer gap, as after standby, is cut out of the video."""
BT709 = 1
CONTAINER_OPTIONS = {
    # Self-contained fragments, so that the file plays up to the last one after a power failure.
    "mp4": {"movflags": "frag_keyframe+empty_moov+default_base_moof", "frag_duration": "250000"},
    "matroska": {"cluster_time_limit": "250"},
    # Seven transport packets fit one Ethernet frame.
    "mpegts": {"pkt_size": "1316"},
    # Interleaved in the TCP connection, because RTP over UDP would open listening ports.
    "rtsp": {"rtsp_transport": "tcp", "timeout": str(NETWORK_TIMEOUT_US)},
    "h264": {},
}
ROTATION_FILTERS: dict[int, list[tuple[str, str | None]]] = {
    0: [],
    90: [("transpose", "clock")],
    180: [("hflip", None), ("vflip", None)],
    270: [("transpose", "cclock")],
}


def assign_pts(records: Iterable[VideoRecord], fps: float) -> Iterator[tuple[VideoRecord, int]]:
    """Yield each record with a presentation time in `TIME_BASE` that rises strictly from 0."""
    pts, previous_ns = 0, None
    for record in records:
        if previous_ns is not None:
            interval_ns = record.timestamp_ns - previous_ns
            if not 0 < interval_ns <= max(MAX_TIMESTAMP_GAP_NS, 3e9 / fps):
                interval_ns = round(1e9 / fps)
            pts += max(round(interval_ns / (TIME_BASE * 10**9)), 1)
        previous_ns = record.timestamp_ns
        yield record, pts


def _open_container(setup: WriterSetup) -> Any:
    options = CONTAINER_OPTIONS[setup.container] | {"flush_packets": "1"}
    url = urlsplit(setup.output)
    if url.scheme == "udp" and _is_ipv4_loopback(url.hostname):
        options["localaddr"] = "127.0.0.1"  # otherwise the sending socket binds every interface
    return av.open(setup.output, "w", setup.container, options=options)


def _is_ipv4_loopback(host: str | None) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False


def _build_filter_graph(setup: WriterSetup, frame: Any) -> Any:
    """Return a graph that scales, converts to BT.709 YUV and rotates frames like `frame`."""
    width, height = setup.size[:: -1 if setup.rotation_degrees % 180 else 1]
    scale = f"{width}:{height}:flags=bilinear:out_color_matrix=bt709:out_range=tv"
    graph = Graph()
    filters = [("scale", scale), ("format", "yuv420p"), *ROTATION_FILTERS[setup.rotation_degrees]]
    if frame.format.name.startswith("bayer"):
        filters.insert(0, ("format", "rgb24"))  # the direct conversion ignores the colour matrix
    graph.link_nodes(
        graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=TIME_BASE
        ),
        *(graph.add(name, arguments) for name, arguments in filters),
        graph.add("buffersink"),
    ).configure()
    return graph


def _encode_frames(
    container: Any, setup: WriterSetup, records: Iterable[tuple[VideoRecord, int]]
) -> Iterator[Any]:
    options = {
        "preset": "ultrafast",
        "tune": "zerolatency",
        "maxrate": str(setup.bitrate_bps),
        "bufsize": str(setup.bitrate_bps),
        "forced-idr": "1",
    }
    rate = Fraction(setup.fps).limit_denominator(1001)
    stream = container.add_stream("libx264", rate, options=options)
    codec = stream.codec_context
    codec.width, codec.height = setup.size
    codec.pix_fmt = "yuv420p"
    codec.bit_rate, codec.gop_size = setup.bitrate_bps, setup.keyframe_interval
    codec.colorspace = codec.color_primaries = codec.color_trc = BT709
    codec.thread_count = ENCODER_THREAD_COUNT
    codec.time_base = stream.time_base = TIME_BASE
    keyframe_period = setup.keyframe_interval / setup.fps / TIME_BASE
    graphs: dict[tuple[str, int, int], Any] = {}
    keyframe_pts = 0
    for record, pts in records:
        pixels = np.frombuffer(record.payload, np.uint8).reshape(record.height, record.width, -1)
        frame = av.VideoFrame.from_ndarray(pixels.squeeze(), record.format)
        frame.pts, frame.time_base = pts, TIME_BASE
        key = record.format, record.width, record.height
        if key not in graphs:
            graphs[key] = _build_filter_graph(setup, frame)
        graphs[key].push(frame)
        frame = graphs[key].pull()
        # By time as well as by count, so that a viewer can join promptly when frames are dropped.
        if pts - keyframe_pts >= keyframe_period:
            frame.pict_type, keyframe_pts = av.video.frame.PictureType.I, pts
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _wrap_packets(
    container: Any, setup: WriterSetup, records: Iterable[tuple[VideoRecord, int]]
) -> Iterator[Any]:
    """Yield the camera's H.264 unchanged. The first record holds the parameter sets."""
    stream = None
    for record, pts in records:
        if stream is None:
            with av.open(io.BytesIO(record.payload), "r", "h264") as probe:
                stream = container.add_stream_from_template(probe.streams.video[0])
            stream.time_base = TIME_BASE
        packet = av.Packet(bytes(record.payload))
        packet.stream, packet.time_base, packet.is_keyframe = stream, TIME_BASE, record.is_keyframe
        packet.pts = packet.dts = pts
        packet.duration = round(1 / setup.fps / TIME_BASE)
        yield packet


def write_video(setup: WriterSetup, records: Iterator[VideoRecord]) -> None:
    """Write `records`, which are all H.264 or all pixels. Raises `OSError` or `av.FFmpegError`."""
    if (first := next(records, None)) is None:
        return
    make_packets = _wrap_packets if first.format == H264 else _encode_frames
    path = Path(setup.output)
    is_on_disk = path.is_absolute() and (path.is_file() or not path.exists())
    with _open_container(setup) as container:
        packets = make_packets(container, setup, assign_pts(chain([first], records), setup.fps))
        for index, packet in enumerate(packets):
            if packet.is_keyframe and is_on_disk:
                _require_free_space(path.resolve().parent)
            signal.alarm(WRITE_TIMEOUT_S)  # SIGALRM ends the process, also if it is orphaned
            container.mux(packet)
            signal.alarm(0)
            if index == 0:
                os.write(sys.stdout.fileno(), READY_LINE)
        signal.alarm(WRITE_TIMEOUT_S)


def _require_free_space(directory: Path) -> None:
    if shutil.disk_usage(directory).free < MIN_FREE_BYTES:
        raise OSError(f"less than {MIN_FREE_BYTES // 10**6} MB of disk space is free")


def run_writer() -> None:
    # systemd signals the whole service; the daemon then closes the pipe.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(NICE_INCREMENT)
    if not (line := sys.stdin.buffer.readline()):
        return
    try:
        write_video(WriterSetup(**json.loads(line)), read_records(sys.stdin.buffer))
    except (OSError, av.FFmpegError) as error:
        sys.exit(error.strerror or str(error))


if __name__ == "__main__":
    run_writer()
