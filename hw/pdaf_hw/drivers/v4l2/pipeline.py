"""Configuration of a camera, from the sensor's mode to the format of its capture nodes."""

from contextlib import ExitStack
from dataclasses import dataclass

import videodev2 as v4l2

from pdaf_hw.drivers.v4l2 import abi
from pdaf_hw.drivers.v4l2.device_node import DeviceNode
from pdaf_hw.drivers.v4l2.discovery import EMBEDDED_PAD, IMAGE_PAD, MediaSource, PlainSource, Route
from pdaf_hw.drivers.v4l2.media import Entity, set_link
from pdaf_hw.errors import InputError
from pdaf_hw.module import Crop, Module
from pdaf_hw.sensor.stream_format import StreamFormat, flip_bayer_order

FOURCCS = {name: getattr(v4l2, f"V4L2_PIX_FMT_{name}") for name in abi.BUS_CODES} | {
    f"{name}_CSI2P": getattr(v4l2, f"V4L2_PIX_FMT_{name}P")
    for name in abi.BUS_CODES
    if name.endswith("10")
}
"""By libcamera's names, which `RawFormat` reads."""


@dataclass(frozen=True)
class Pipeline:
    """Open, configured nodes."""

    stream_format: StreamFormat
    sensor: DeviceNode
    """The node with the exposure controls."""
    image: DeviceNode
    embedded: DeviceNode | None = None
    """None if the module has no grid, or the kernel offers no embedded-data node."""


def configure_pipeline(
    source: MediaSource | PlainSource, module: Module, opened: ExitStack
) -> Pipeline:
    """Lock and configure `source` for `module`, adding every opened node to `opened`.

    Raises `InputError` if the camera cannot deliver the format, and `DeviceError`.
    """
    if isinstance(source, PlainSource):
        return _configure_plain(source, module, opened)
    return _configure_graph(source, module, opened)


def _configure_plain(source: PlainSource, module: Module, opened: ExitStack) -> Pipeline:
    node = opened.enter_context(DeviceNode(source.node))
    node.acquire_lock()
    flips = _clear_flips(node)
    stream_format = _set_image_format(
        node, _get_bus_format_name(module, flips), module.sensor, None, flips
    )
    return Pipeline(stream_format, node, node)


def _configure_graph(source: MediaSource, module: Module, opened: ExitStack) -> Pipeline:
    if not source.image:
        raise InputError(
            f"{source.graph.path} is not a receiver that pdaf can set up: it supports unicam, "
            "rp1-cfe, and sensors linked straight to a capture node"
        )

    def open_node(entity: Entity) -> DeviceNode:
        if entity.node is None:
            raise InputError(f"{entity.name} has no device node")
        return opened.enter_context(DeviceNode(entity.node))

    media = opened.enter_context(DeviceNode(source.graph.path))
    media.acquire_lock()
    routes = source.image + (source.embedded if module.grid else ())
    _enable_only_links(media, source, routes)

    sensor = open_node(source.sensor)
    # These controls persist after the program that set them. HDR hides the non-HDR modes.
    sensor.set_clamped_control(v4l2.V4L2_CID_TEST_PATTERN, 0, "turn the test pattern off")
    if digital_gain := sensor.query_control(v4l2.V4L2_CID_DIGITAL_GAIN):
        unity = module.unity_digital_gain or digital_gain.default
        sensor.set_clamped_control(v4l2.V4L2_CID_DIGITAL_GAIN, unity, "set the digital gain")
    sensor.set_clamped_control(v4l2.V4L2_CID_WIDE_DYNAMIC_RANGE, 0, "turn HDR off")
    flips = _clear_flips(sensor)
    requested = _get_pad_format(sensor, IMAGE_PAD)
    requested.width, requested.height = module.sensor
    requested.code = abi.BUS_CODES[_get_bus_format_name(module, flips)]
    applied = _set_pad_format(sensor, IMAGE_PAD, requested)
    name = next((name for name, code in abi.BUS_CODES.items() if code == applied.code), None)
    if name is None:
        raise InputError(f"{source.sensor_name} does not deliver 10, 12 or 14-bit Bayer pixels")

    # The kernel validates every enabled link, even one whose data nobody captures.
    for link in source.graph.links:
        in_use = link.is_enabled or link in routes
        if link.source.entity == source.sensor and in_use and _is_bridge(link.sink.entity):
            source_format = _get_pad_format(sensor, link.source.index)
            bridge = open_node(link.sink.entity)
            _set_pad_format(bridge, link.sink.index, source_format)
            # libcamera sets the source pad too, and so does not rely on the driver to.
            for _, onward in (r for r in (source.image, source.embedded) if r[:1] == (link,)):
                _set_pad_format(bridge, onward.source.index, source_format)

    image = open_node(source.image[-1].sink.entity)
    stream_format = _set_image_format(
        image, name, (applied.width, applied.height), _get_crop(sensor), flips
    )
    if not (module.grid and source.embedded):
        return Pipeline(stream_format, sensor, image)
    embedded = open_node(source.embedded[-1].sink.entity)
    _set_embedded_format(embedded, _get_pad_format(sensor, EMBEDDED_PAD))
    return Pipeline(stream_format, sensor, image, embedded)


def _is_bridge(entity: Entity) -> bool:
    return entity.function != abi.MEDIA_ENT_F_IO_V4L


def _enable_only_links(media: DeviceNode, source: MediaSource, requested: Route) -> None:
    """rp1-cfe waits for every linked node to stream, and libcamera leaves its links enabled."""
    if source.receiver:
        for link in source.graph.links:
            if link not in requested:
                set_link(media, link, False)
    for link in requested:
        set_link(media, link, True)


def _clear_flips(sensor: DeviceNode) -> tuple[bool, bool]:
    """Clear the flips that another program left. Returns those that the driver keeps."""
    return (
        bool(sensor.set_clamped_control(v4l2.V4L2_CID_HFLIP, 0, "clear the flip")),
        bool(sensor.set_clamped_control(v4l2.V4L2_CID_VFLIP, 0, "clear the flip")),
    )


def _get_bus_format_name(module: Module, flips: tuple[bool, bool]) -> str:
    bits = module.white_level.bit_length()
    name = f"S{flip_bayer_order(module.bayer or 'RGGB', *flips)}{bits}"
    if name not in abi.BUS_CODES:
        raise InputError(f"{module.name} has {bits}-bit pixels; V4L2 capture takes 10, 12 or 14")
    return name


def _get_pad_format(subdevice: DeviceNode, pad: int) -> abi.v4l2_mbus_framefmt:
    request = abi.v4l2_subdev_format(abi.V4L2_SUBDEV_FORMAT_ACTIVE, pad)
    subdevice.ioctl(abi.VIDIOC_SUBDEV_G_FMT, request, "read a pad's format")
    return abi.v4l2_mbus_framefmt.from_buffer_copy(request.format)


def _set_pad_format(
    subdevice: DeviceNode, pad: int, requested: abi.v4l2_mbus_framefmt
) -> abi.v4l2_mbus_framefmt:
    request = abi.v4l2_subdev_format(abi.V4L2_SUBDEV_FORMAT_ACTIVE, pad, requested)
    request.format.field = v4l2.V4L2_FIELD_NONE
    subdevice.ioctl(abi.VIDIOC_SUBDEV_S_FMT, request, "set a pad's format")
    return _get_pad_format(subdevice, pad)


def _get_crop(sensor: DeviceNode) -> Crop | None:
    """Return the crop relative to the active pixels, or None if the driver does not report it."""
    crop, bounds = (
        sensor.try_ioctl(
            abi.VIDIOC_SUBDEV_G_SELECTION,
            abi.v4l2_subdev_selection(abi.V4L2_SUBDEV_FORMAT_ACTIVE, IMAGE_PAD, target),
            "read the crop",
        )
        for target in (v4l2.V4L2_SEL_TGT_CROP, v4l2.V4L2_SEL_TGT_CROP_DEFAULT)
    )
    if not crop or not bounds:
        return None
    return crop.r.left - bounds.r.left, crop.r.top - bounds.r.top, crop.r.width, crop.r.height


def _set_image_format(
    node: DeviceNode,
    bus_name: str,
    size: tuple[int, int],
    crop: Crop | None,
    flips: tuple[bool, bool],
) -> StreamFormat:
    # Packed comes first: rp1-cfe stores a 10-bit bus in no other way.
    for name in (f"{bus_name}_CSI2P", bus_name):
        if name not in FOURCCS:
            continue
        request = v4l2.v4l2_format(type=v4l2.V4L2_BUF_TYPE_VIDEO_CAPTURE)
        pix = request.fmt.pix
        pix.width, pix.height = size
        pix.pixelformat, pix.field = FOURCCS[name], v4l2.V4L2_FIELD_NONE
        node.ioctl(v4l2.VIDIOC_S_FMT, request, "set the image format")
        if pix.pixelformat == FOURCCS[name]:
            return StreamFormat(name, (pix.width, pix.height), pix.bytesperline, crop, *flips)
    raise InputError(f"{node.path} cannot capture {bus_name}")


def _set_embedded_format(node: DeviceNode, source_format: abi.v4l2_mbus_framefmt) -> None:
    request = v4l2.v4l2_format(type=v4l2.V4L2_BUF_TYPE_META_CAPTURE)
    request.fmt.meta.dataformat = v4l2.V4L2_META_FMT_SENSOR_DATA
    request.fmt.meta.buffersize = source_format.width * source_format.height
    node.ioctl(v4l2.VIDIOC_S_FMT, request, "set the embedded-data format")
