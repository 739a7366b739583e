"""The kernel interfaces that the `videodev2` package lacks: media graphs, sub-devices, dma-bufs.

Names are the kernel's, so that the tests can check each one against its headers.
"""

from ctypes import Structure, c_char, c_int, c_int64, c_short, c_uint16, c_uint32, c_uint64

from videodev2.videodev2 import _IOW, _IOWR, v4l2_rect


def _make_uint32_fields(names: str) -> list[tuple[str, type[c_uint32]]]:
    return [(name, c_uint32) for name in names.split()]


class media_v2_entity(Structure):
    _fields_ = (
        ("id", c_uint32),
        ("name", c_char * 64),
        *_make_uint32_fields("function flags"),
        ("reserved", c_uint32 * 5),
    )


class media_v2_interface(Structure):
    # `raw` is the union that starts with a device node's major and minor numbers.
    _fields_ = (
        *_make_uint32_fields("id intf_type flags"),
        ("reserved", c_uint32 * 9),
        ("raw", c_uint32 * 16),
    )


class media_v2_pad(Structure):
    _fields_ = (*_make_uint32_fields("id entity_id flags index"), ("reserved", c_uint32 * 4))


class media_v2_link(Structure):
    _fields_ = (*_make_uint32_fields("id source_id sink_id flags"), ("reserved", c_uint32 * 6))


class media_v2_topology(Structure):
    _fields_ = (
        ("topology_version", c_uint64),
        *_make_uint32_fields("num_entities reserved1"),
        ("ptr_entities", c_uint64),
        *_make_uint32_fields("num_interfaces reserved2"),
        ("ptr_interfaces", c_uint64),
        *_make_uint32_fields("num_pads reserved3"),
        ("ptr_pads", c_uint64),
        *_make_uint32_fields("num_links reserved4"),
        ("ptr_links", c_uint64),
    )


class media_pad_desc(Structure):
    _fields_ = (
        ("entity", c_uint32),
        ("index", c_uint16),
        ("flags", c_uint32),
        ("reserved", c_uint32 * 2),
    )


class media_link_desc(Structure):
    _fields_ = (
        ("source", media_pad_desc),
        ("sink", media_pad_desc),
        ("flags", c_uint32),
        ("reserved", c_uint32 * 2),
    )


class v4l2_mbus_framefmt(Structure):
    _fields_ = (
        *_make_uint32_fields("width height code field colorspace"),
        ("ycbcr_enc", c_uint16),
        ("quantization", c_uint16),
        ("xfer_func", c_uint16),
        ("flags", c_uint16),
        ("reserved", c_uint16 * 10),
    )


# Newer kernels name the first reserved word of these two `stream`; 0 is the only stream.
class v4l2_subdev_format(Structure):
    _fields_ = (
        *_make_uint32_fields("which pad"),
        ("format", v4l2_mbus_framefmt),
        ("_unused", c_uint32 * 8),
    )


class v4l2_subdev_selection(Structure):
    _fields_ = (
        *_make_uint32_fields("which pad target flags"),
        ("r", v4l2_rect),
        ("_unused", c_uint32 * 8),
    )


class flock(Structure):
    _fields_ = (
        ("l_type", c_short),
        ("l_whence", c_short),
        ("l_start", c_int64),
        ("l_len", c_int64),
        ("l_pid", c_int),
    )


class dma_buf_sync(Structure):
    _fields_ = (("flags", c_uint64),)


DMA_BUF_IOCTL_SYNC = _IOW("b", 0, dma_buf_sync)
DMA_BUF_SYNC_READ, DMA_BUF_SYNC_START, DMA_BUF_SYNC_END = 1, 0, 4

MEDIA_IOC_SETUP_LINK = _IOWR("|", 0x03, media_link_desc)
MEDIA_IOC_G_TOPOLOGY = _IOWR("|", 0x04, media_v2_topology)
VIDIOC_SUBDEV_G_FMT = _IOWR("V", 4, v4l2_subdev_format)
VIDIOC_SUBDEV_S_FMT = _IOWR("V", 5, v4l2_subdev_format)
VIDIOC_SUBDEV_G_SELECTION = _IOWR("V", 61, v4l2_subdev_selection)
V4L2_SUBDEV_FORMAT_ACTIVE = 1

MEDIA_ENT_F_IO_V4L = 0x10001
MEDIA_ENT_F_CAM_SENSOR = 0x20001
MEDIA_ENT_F_LENS = 0x20003
MEDIA_LNK_FL_ENABLED = 1
MEDIA_LNK_FL_IMMUTABLE = 2
MEDIA_LNK_FL_LINK_TYPE = 0xF << 28
MEDIA_LNK_FL_DATA_LINK = 0
MEDIA_LNK_FL_INTERFACE_LINK = 1 << 28
MEDIA_LNK_FL_ANCILLARY_LINK = 2 << 28

BUS_CODES = {
    "SBGGR10": 0x3007,
    "SGBRG10": 0x300E,
    "SGRBG10": 0x300A,
    "SRGGB10": 0x300F,
    "SBGGR12": 0x3008,
    "SGBRG12": 0x3010,
    "SGRBG12": 0x3011,
    "SRGGB12": 0x3012,
    "SBGGR14": 0x3019,
    "SGBRG14": 0x301A,
    "SGRBG14": 0x301B,
    "SRGGB14": 0x301C,
}
"""`MEDIA_BUS_FMT_<name>_1X<bits>`."""
