"""Video to files and to receivers on loopback, decoded by the system's FFmpeg."""

import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from support.colour_frames import MODULE, classify_quadrants
from support.media_rig import (
    FRAME_INTERVAL_NS,
    MediaRig,
    QuadrantCamera,
    decode_with_ffmpeg,
    find_program,
    probe_with_ffprobe,
)

from pdaf_hw.errors import InputError
from pdaf_hw.storage.schema import validate_document
from pdaf_service.media import video, video_writer
from pdaf_service.media.settings import VideoSettings
from pdaf_service.media.video_pipe import VideoRecord


@pytest.fixture(autouse=True)
def shorten_timeouts(monkeypatch):
    monkeypatch.setattr(video, "RETRY_INTERVAL_S", 0.2)
    monkeypatch.setattr(video, "CLOSE_TIMEOUT_S", 30)


def find_writer_pid():
    tasks = Path("/proc/self/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    (pid,) = (pid for pid in children if "video_writer" in Path(f"/proc/{pid}/cmdline").read_text())
    return int(pid)


def find_free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def list_listening_addresses(pid):
    """Return the hexadecimal local addresses of the process's listening TCP and all UDP sockets."""
    sockets = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir()}
    return {
        fields[1].partition(":")[0]
        for table in [*Path("/proc/net").glob("tcp*"), *Path("/proc/net").glob("udp*")]
        for fields in map(str.split, table.read_text().splitlines()[1:])
        if f"socket:[{fields[9]}]" in sockets and (fields[3] == "0A" or "udp" in table.name)
    }


@pytest.mark.parametrize(
    ("name", "box", "rotation_degrees", "expected_size", "expected_quadrants"),
    [
        ("video.mp4", (1280, 720), 0, (192, 128), "RGB-"),
        ("vidéo 1:2.MKV", (96, 96), 90, (64, 96), "BR-G"),
        ("video.ts", (96, 96), 180, (96, 64), "-BGR"),
        ("video.h264", (1280, 720), 270, (128, 192), "G-RB"),
    ],
)
def test_each_container_plays_upright_and_in_colour(
    tmp_path, name, box, rotation_degrees, expected_size, expected_quadrants
):
    path = tmp_path / name
    with MediaRig(tmp_path, {"output": str(path), "size": box}, None, rotation_degrees) as rig:
        rig.wait_for_video_frames(10)
    stream, counts = probe_with_ffprobe(path), rig.media.get_counts()
    assert (stream["codec_name"], stream["width"], stream["height"]) == ("h264", *expected_size)
    assert int(stream["nb_read_frames"]) == counts["video_frames"]
    assert counts["video_frames"] + counts["video_dropped"] == rig.camera.sequence
    last_frame = decode_with_ffmpeg(path, expected_size)[-1]
    assert classify_quadrants(last_frame) == expected_quadrants
    row, column = divmod(expected_quadrants.index("R"), 2)
    width, height = expected_size
    red = last_frame[height // 4 * (2 * row + 1), width // 4 * (2 * column + 1)]
    # The scene's 0.1 is 89 in sRGB. A wrong YUV matrix moves the green channel by over 10.
    assert int(red[1]) == pytest.approx(89, abs=4)


def test_a_killed_writer_leaves_a_playable_file_that_is_not_overwritten(tmp_path, caplog):
    path = tmp_path / "video.mp4"
    with MediaRig(tmp_path, {"output": str(path)}) as rig:
        rig.submit_until(lambda: path.exists() and path.read_bytes().count(b"moof") >= 3)
        os.kill(find_writer_pid(), signal.SIGKILL)
        rig.submit_until(lambda: rig.media.video_state == "failed")
        content = path.read_bytes()
        rig.submit_until(lambda: rig.media.video_state == "running")
    assert path.read_bytes() == content
    assert len(decode_with_ffmpeg(path, MODULE.sensor)) >= 2
    assert len(decode_with_ffmpeg(tmp_path / "video-001.mp4", MODULE.sensor)) >= 1
    assert "the writer stopped with status -9" in caplog.text


def test_a_stalled_disk_drops_video_frames_and_blocks_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "CLOSE_TIMEOUT_S", 0.5)
    os.mkfifo(path := tmp_path / "stalled.ts")
    with MediaRig(tmp_path, {"output": str(path)}) as rig:
        rig.submit_until(lambda: rig.camera.sequence > 2 * video.MAX_QUEUED_RECORDS)
        assert rig.wait_for_result(rig.media.request_image()).jpeg
        assert rig.camera.open_frame_count <= 1
        counts = rig.media.get_counts()
        assert counts["video_frames"] == 0
        assert counts["video_dropped"] >= video.MAX_QUEUED_RECORDS - 2
        writer_pid = find_writer_pid()
    assert not Path(f"/proc/{writer_pid}").exists()


def test_the_writer_leaves_disk_space_for_other_files(tmp_path, monkeypatch):
    monkeypatch.setattr(video_writer, "MIN_FREE_BYTES", 10**18)
    path = tmp_path / "video.ts"
    setup = video.WriterSetup(str(path), "mpegts", (64, 64), 0, 30, 10**6, 30)
    record = VideoRecord("rgb24", 64, 64, 0, True, bytes(64 * 64 * 3))
    with pytest.raises(OSError, match="MB of disk space is free"):
        video_writer.write_video(setup, iter([record]))
    assert not path.exists(), "each retry would leave another file"


def test_timestamps_keep_dropped_frames_and_skip_restarts():
    timestamps_ms = [5000, 5040, 5160, 0, 40, 900_000]
    records = [VideoRecord("rgb24", 1, 1, ms * 10**6, True, b"") for ms in timestamps_ms]
    pts_ms = [pts / 90 for _, pts in video_writer.assign_pts(records, fps=25)]
    assert pts_ms == [0, 40, 160, 200, 240, 280]


class EncodingCamera(QuadrantCamera):
    """Sends H.264 of frames whose brightness rises, as picamera2's encoder would."""

    def start_encoder(self, size, rotation_degrees, bitrate_bps, keyframe_interval, on_packet):
        self.on_packet, self.codec = on_packet, av.CodecContext.create("libx264", "w")
        self.codec.width, self.codec.height = size
        self.codec.pix_fmt, self.codec.time_base = "yuv420p", Fraction(1, 30)
        self.codec.options = {"tune": "zerolatency", "x264-params": "keyint=5:scenecut=0"}
        return True

    def encode_frame(self, index):
        pixels = np.full((self.codec.height, self.codec.width, 3), 10 * index, np.uint8)
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts = index
        (packet,) = self.codec.encode(frame)
        self.on_packet(bytes(packet), index * FRAME_INTERVAL_NS, packet.is_keyframe)


def test_the_cameras_packets_resume_at_a_keyframe_after_a_drop(tmp_path, monkeypatch):
    path = tmp_path / "video.mp4"
    with MediaRig(tmp_path, {"output": str(path)}, camera=EncodingCamera()) as rig:
        assert not rig.media.is_frame_needed
        for index in range(15):
            monkeypatch.setattr(video, "MAX_QUEUED_RECORDS", 0 if index == 7 else 60)
            rig.camera.encode_frame(index)
    brightness = decode_with_ffmpeg(path, MODULE.sensor).mean(axis=(1, 2, 3))
    assert (brightness / 10).round().tolist() == [*range(7), *range(10, 15)]
    assert rig.media.get_counts()["video_dropped"] == 3


def test_ffmpeg_plays_the_udp_stream(tmp_path):
    url = f"udp://127.0.0.1:{find_free_port(socket.SOCK_DGRAM)}"
    with MediaRig(tmp_path, {"output": url}) as rig:
        rig.wait_for_video_frames(1)
        assert list_listening_addresses(find_writer_pid()) == {"0100007F"}
        rig.start_loop()
        options = ["-localaddr", "127.0.0.1", "-analyzeduration", "1500000"]
        frames = decode_with_ffmpeg(url, MODULE.sensor, *options, frame_count=5)
    assert [classify_quadrants(frame) for frame in frames] == ["RGB-"] * 5


@contextmanager
def run_rtsp_server(directory, port):
    configuration = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
        "paths": {"all_others": None},
    }
    (path := directory / "mediamtx.yml").write_text(json.dumps(configuration))
    command = [find_program("mediamtx"), path]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as server:
        try:
            yield server
        finally:
            server.kill()


def test_ffmpeg_plays_the_stream_from_an_rtsp_server_that_starts_late(tmp_path, caplog):
    port = find_free_port()
    url = f"rtsp://127.0.0.1:{port}/camera"
    with MediaRig(tmp_path, {"output": url.replace("//", "//user:secret@")}) as rig:
        rig.submit_until(lambda: rig.media.video_state == "failed")
        assert "Connection refused" in caplog.text
        with run_rtsp_server(tmp_path, port) as server:
            rig.submit_until(lambda: rig.media.video_state == "running")
            writer_pid = find_writer_pid()
            assert list_listening_addresses(server.pid) == {"0100007F"}
            assert list_listening_addresses(writer_pid) == set()
            assert "secret" not in Path(f"/proc/{writer_pid}/cmdline").read_text()
            rig.start_loop()
            options = ["-rtsp_transport", "tcp"]
            frames = decode_with_ffmpeg(url, MODULE.sensor, *options, frame_count=5)
    assert [classify_quadrants(frame) for frame in frames] == ["RGB-"] * 5
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("output", "expected_message"),
    [
        ("video.avi", "ends in .mp4, .mkv, .ts, .h264"),
        ("", "ends in .mp4"),
        ("a\nb.mp4", "no control characters"),
        ("http://127.0.0.1/video.mp4", "must start with rtsp:// or udp://"),
        ("udp://127.0.0.1", "host and port"),
        ("udp://:5000", "host and port"),
        ("rtsp://user:secret@127.0.0.1:99999/camera", "host and port"),
        ("udp://127.0.0.1:5000?listen=1", "takes only ttl"),
    ],
)
def test_an_invalid_output_is_refused(output, expected_message):
    with pytest.raises(InputError, match=expected_message) as error:
        validate_document(VideoSettings, {"output": output}, "options")
    assert "secret" not in str(error.value)


def test_an_output_that_cannot_be_created_is_refused(tmp_path):
    (tmp_path / "directory.mp4").mkdir()
    for name, expected_message in [("directory.mp4", "is a directory"), ("a/b.mp4", "not exist")]:
        with pytest.raises(InputError, match=expected_message):
            video.VideoOutput(VideoSettings(output=str(tmp_path / name)), 30)
