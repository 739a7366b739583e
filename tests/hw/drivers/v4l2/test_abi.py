"""Every number and layout that the V4L2 back end uses, against the kernel's headers."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import videodev2

from pdaf_hw.drivers.v4l2 import abi, pipeline

HEADERS = (
    "fcntl",
    "stddef",
    "stdio",
    "linux/dma-buf",
    "linux/media",
    "linux/v4l2-subdev",
    "linux/videodev2",
)
RASPBERRY_PI_ONLY = {"V4L2_META_FMT_SENSOR_DATA"}
NESTED = {
    "v4l2_format": ("fmt.pix", "fmt.meta.dataformat", "fmt.meta.buffersize"),
    "v4l2_buffer": ("m.offset", "m.fd", "timestamp.tv_sec", "timestamp.tv_usec"),
    "v4l2_ext_control": ("value64",),
}
NOT_IN_EVERY_HEADER = re.compile(r"_unused|u|reserved\d?")


def collect_used_names():
    source = "".join(path.read_text() for path in Path(abi.__file__).parent.glob("*.py"))
    referenced = set(re.findall(r"\b(?:VIDIOC_|V4L2_|v4l2_)\w+", source)) | {"v4l2_pix_format"}
    referenced |= {f"V4L2_PIX_FMT_{name.replace('_CSI2P', 'P')}" for name in pipeline.FOURCCS}
    names = {name: getattr(videodev2, name) for name in referenced if hasattr(videodev2, name)}
    names |= {name: value for name, value in vars(abi).items() if not name.startswith("_")}
    return names | {f"MEDIA_BUS_FMT_{n}_1X{n[-2:]}": code for n, code in abi.BUS_CODES.items()}


def iterate_layout_expressions(name, struct):
    yield f"sizeof(struct {name})", ctypes.sizeof(struct)
    fields = [field for field, _ in struct._fields_ if not NOT_IN_EVERY_HEADER.fullmatch(field)]
    for path in (*fields, *NESTED.get(name, ())):
        holder, offset = struct, 0
        for part in path.split("."):
            field = getattr(holder, part)
            holder, offset = dict(holder._fields_).get(part), offset + field.offset
        yield f"offsetof(struct {name}, {path})", offset
        yield f"sizeof(((struct {name} *)0)->{path})", field.size


@pytest.fixture(scope="module")
def expressions():
    """C expressions, and the values that the Python definitions give them."""
    values = {}
    for name, value in collect_used_names().items():
        if isinstance(value, int) and name not in RASPBERRY_PI_ONLY:
            values[name] = value & 0xFFFFFFFF
        elif isinstance(value, type) and hasattr(value, "_fields_"):
            values.update(iterate_layout_expressions(name, value))
    return values


def test_the_compiler_agrees_with_every_number_and_layout(expressions, tmp_path):
    lines = [f"#include <{header}.h>" for header in HEADERS]
    lines += ["int main(void) {", *(f'printf("%u\\n", (unsigned)({c}));' for c in expressions), "}"]
    (tmp_path / "probe.c").write_text("\n".join(lines))
    subprocess.run(["cc", "probe.c", "-o", "probe"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "probe").split()
    assert dict(zip(expressions, map(int, printed), strict=True)) == expressions


def test_the_probe_covers_the_binding_and_our_own_definitions(expressions):
    expected = {
        "VIDIOC_DQBUF",
        "MEDIA_IOC_G_TOPOLOGY",
        "V4L2_CID_FOCUS_ABSOLUTE",
        "V4L2_PIX_FMT_SRGGB10P",
        "offsetof(struct v4l2_buffer, sequence)",
        "offsetof(struct flock, l_pid)",
    }
    assert expected <= expressions.keys()


def test_embedded_data_has_raspberry_pis_fourcc():
    assert videodev2.V4L2_META_FMT_SENSOR_DATA.to_bytes(4, "little") == b"SENS"
