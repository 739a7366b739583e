import pytest
from support.recorded_engine import RecordedEngine


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """120 frames of continuous mode on three subjects, with every topic."""
    rig = RecordedEngine(tmp_path_factory.mktemp("récordings here"), thumbnails=True)
    rig.recorder.record_command({"SetLimits": {"dioptres": (1, 9)}})
    rig.recorder.record_traffic("serial", "in", b"\x81\x01\xff")
    rig.recorder.record_traffic("socket", "out", b"OK\n")
    rig.recorder.record_fault("lens", "<img src=x onerror=alert(1)>")
    for in_focus_code in (700, 500, 850):
        rig.run_frames(40, in_focus_code)
    return rig.save_and_close()
