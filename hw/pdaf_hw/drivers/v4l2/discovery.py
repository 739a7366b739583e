"""Discovery of cameras and lenses by media entity, because node numbers change between boots."""

from dataclasses import dataclass
from pathlib import Path

import videodev2 as v4l2

from pdaf_hw.drivers.v4l2 import abi, media
from pdaf_hw.drivers.v4l2.device_node import DeviceNode
from pdaf_hw.drivers.v4l2.media import Entity, Graph, Link, Pad
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import Module
from pdaf_hw.sensor.stream_format import select_camera

IMAGE_PAD, EMBEDDED_PAD = 0, 1
SUBDEVICES = Path("/sys/class/video4linux")


@dataclass(frozen=True)
class Receiver:
    """A CSI-2 receiver, by the names of its capture entities."""

    name: str
    image: tuple[str, ...]
    embedded: str
    embedded_alignment_bytes: int


RECEIVERS = (
    Receiver("unicam", ("unicam-image",), "unicam-embedded", 16),
    Receiver("rp1-cfe", ("rp1-cfe-csi2_ch0", "rp1-cfe-csi2-ch0"), "rp1-cfe-embedded", 1),
)

Route = tuple[Link, ...]
"""The links from a sensor's pad to a capture node."""


@dataclass(frozen=True)
class MediaSource:
    """A sensor in a media graph."""

    graph: Graph
    sensor: Entity
    receiver: Receiver | None
    image: Route
    embedded: Route
    lens: Entity | None

    @property
    def sensor_name(self) -> str:
        """Without the I2C address that most drivers add."""
        return self.sensor.name.split(" ")[0].lower()

    @property
    def lens_node(self) -> Path | None:
        return self.lens.node if self.lens else None

    @property
    def embedded_node(self) -> Path | None:
        return self.embedded[-1].sink.entity.node if self.embedded else None

    @property
    def embedded_alignment_bytes(self) -> int:
        """The expected padding of embedded lines."""
        return self.receiver.embedded_alignment_bytes if self.receiver else 1

    @property
    def nodes(self) -> tuple[Path, ...]:
        """The nodes that identify this camera: its media node, sub-device and image node."""
        entities = (self.sensor, *(link.sink.entity for link in self.image[-1:]))
        return self.graph.path, *(entity.node for entity in entities if entity.node)


@dataclass(frozen=True)
class PlainSource:
    """A video node that needs no set-up through a media graph."""

    sensor_name: str
    node: Path


def list_media_paths() -> list[Path]:
    """Return every media node."""
    return sorted(media.DEV.glob("media[0-9]*"))


def list_media_sources() -> list[MediaSource]:
    """Return the cameras of every media graph. Raises `DeviceError`."""
    return [
        source
        for path in list_media_paths()
        for source in find_graph_sources(media.read_graph(path))
    ]


def find_graph_sources(graph: Graph) -> list[MediaSource]:
    """Return the cameras in `graph`."""
    names = {entity.name for entity in graph.entities}
    receiver = next((known for known in RECEIVERS if names & set(known.image)), None)
    sources = []
    for sensor in graph.entities:
        # A USB camera's sensor entity has no node, and is set up through its video node.
        if sensor.function != abi.MEDIA_ENT_F_CAM_SENSOR or sensor.node is None:
            continue
        image = _find_route(graph, Pad(sensor, IMAGE_PAD), receiver.image if receiver else ())
        embedded = _find_route(
            graph, Pad(sensor, EMBEDDED_PAD), (receiver.embedded,) if receiver else ()
        )
        lenses = [
            other
            for owner, other in graph.ancillaries
            if owner == sensor and other.function == abi.MEDIA_ENT_F_LENS
        ]
        sources.append(
            MediaSource(graph, sensor, receiver, image, embedded, next(iter(lenses), None))
        )
    return sources


def _find_route(graph: Graph, start: Pad, targets: tuple[str, ...]) -> Route:
    """Return a route of at most two links to one of `targets`; without any, to any linked node."""
    first_links = [link for link in graph.links if link.source == start]
    routes: list[Route] = [(first,) for first in first_links]
    if targets:
        routes += [
            (first, second)
            for first in first_links
            for second in graph.links
            if second.source.entity == first.sink.entity
        ]
    for route in routes:
        end = route[-1].sink.entity
        if end.function == abi.MEDIA_ENT_F_IO_V4L and (end.name in targets or not targets):
            return route
    return ()


def find_source(device: str | None, module: Module | None = None) -> MediaSource | PlainSource:
    """Return the camera with the node `device`, or else the only one that matches `module`."""
    sources = _find_device_sources(device)
    if device and not sources:
        return _probe_plain_source(Path(device).resolve())
    by_node = {source.sensor.node: source for source in sources}
    names = {node: source.sensor_name for node, source in by_node.items()}
    return by_node[select_camera(names, module)]


def find_libcamera_source(camera_id: str, sensor_name: str) -> MediaSource | None:
    """Return the camera that libcamera calls `camera_id`, or None if no media graph has it."""
    sources = [source for source in list_media_sources() if source.sensor_name == sensor_name]
    if len(sources) == 1:
        return sources[0]
    # libcamera's identifier is the sensor's path in the device tree.
    for source in sources:
        assert source.sensor.node
        if str((SUBDEVICES / source.sensor.node.name / "device/of_node").resolve()).endswith(
            camera_id
        ):
            return source
    return None


def find_lens(camera_device: str | None, module: Module) -> Path:
    """Return the node of the VCM that is linked to the camera. Raises `PdafError`."""
    sources = _find_device_sources(camera_device)
    if camera_device and not sources:
        return _probe_plain_source(Path(camera_device).resolve()).node
    # A camera without a motor must not be given its neighbour's.
    sources = [source for source in sources if source.sensor_name in module.sensor_names] or sources
    names = {source.lens_node: source.sensor_name for source in sources if source.lens_node}
    if not names:
        raise DeviceError(
            f"{sources[0].sensor_name} has no focus motor in the media graph",
            "give the serial bridge's port as the lens, or enable the VCM in the camera's overlay",
        )
    if len(sources) > 1:
        choices = ", ".join(f"{node} ({name})" for node, name in names.items())
        raise InputError("there are several cameras", f"give the lens as one of {choices}")
    return next(iter(names))


def _find_device_sources(device: str | None) -> list[MediaSource]:
    if not device:
        if sources := list_media_sources():
            return sources
        raise DeviceError("no camera found", "check the ribbon cable and the overlay in config.txt")
    path = Path(device).resolve()
    if not path.exists():
        raise DeviceError(f"there is no camera at {device}", "`pdaf doctor` lists them")
    return [source for source in list_media_sources() if path in source.nodes]


def _probe_plain_source(path: Path) -> PlainSource:
    if path.name.startswith("video"):
        with DeviceNode(path) as node:
            capability = node.try_ioctl(
                v4l2.VIDIOC_QUERYCAP, v4l2.v4l2_capability(), "identify the device"
            )
        required = v4l2.V4L2_CAP_VIDEO_CAPTURE | v4l2.V4L2_CAP_STREAMING
        if capability and capability.device_caps & (required | v4l2.V4L2_CAP_IO_MC) == required:
            return PlainSource(
                bytes(capability.card).split(b"\0")[0].decode(errors="replace"), path
            )
    raise InputError(f"{path} is not a camera's media or video node", "`pdaf doctor` lists them")
