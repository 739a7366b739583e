"""A media controller's graph: its entities, their device nodes, and their links."""

from ctypes import addressof
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pdaf_hw.drivers.v4l2 import abi
from pdaf_hw.drivers.v4l2.device_node import DeviceNode

DEV = Path("/dev")
CHARACTER_DEVICES = Path("/sys/dev/char")


@dataclass(frozen=True)
class Entity:
    id: int
    name: str
    function: int
    node: Path | None


@dataclass(frozen=True)
class Pad:
    entity: Entity
    index: int


@dataclass(frozen=True)
class Link:
    source: Pad
    sink: Pad
    is_enabled: bool
    is_immutable: bool


@dataclass(frozen=True)
class Graph:
    path: Path
    entities: tuple[Entity, ...]
    links: tuple[Link, ...]
    ancillaries: tuple[tuple[Entity, Entity], ...]
    """Each sensor with a lens or flash that belongs to it."""


def read_graph(path: Path) -> Graph:
    """Read the topology of the media node `path`. Raises `DeviceError`."""
    status = path.stat()
    media = _open_persistent_node(path, status.st_ino, status.st_ctime_ns)
    topology = media.ioctl(abi.MEDIA_IOC_G_TOPOLOGY, abi.media_v2_topology(), "read the graph")
    raw_entities = (abi.media_v2_entity * topology.num_entities)()
    interfaces = (abi.media_v2_interface * topology.num_interfaces)()
    raw_pads = (abi.media_v2_pad * topology.num_pads)()
    raw_links = (abi.media_v2_link * topology.num_links)()
    topology.ptr_entities, topology.ptr_interfaces = addressof(raw_entities), addressof(interfaces)
    topology.ptr_pads, topology.ptr_links = addressof(raw_pads), addressof(raw_links)
    media.ioctl(abi.MEDIA_IOC_G_TOPOLOGY, topology, "read the graph")

    def filter_links(kind: int) -> list[abi.media_v2_link]:
        return [link for link in raw_links if link.flags & abi.MEDIA_LNK_FL_LINK_TYPE == kind]

    paths = {interface.id: _get_node_path(*interface.raw[:2]) for interface in interfaces}
    nodes = {
        link.sink_id: paths[link.source_id]
        for link in filter_links(abi.MEDIA_LNK_FL_INTERFACE_LINK)
    }
    entities = {
        raw.id: Entity(raw.id, raw.name.decode(errors="replace"), raw.function, nodes.get(raw.id))
        for raw in raw_entities
    }
    pads = {raw.id: Pad(entities[raw.entity_id], raw.index) for raw in raw_pads}
    links = tuple(
        Link(
            pads[link.source_id],
            pads[link.sink_id],
            bool(link.flags & abi.MEDIA_LNK_FL_ENABLED),
            bool(link.flags & abi.MEDIA_LNK_FL_IMMUTABLE),
        )
        for link in filter_links(abi.MEDIA_LNK_FL_DATA_LINK)
    )
    ancillaries = tuple(
        (entities[link.source_id], entities[link.sink_id])
        for link in filter_links(abi.MEDIA_LNK_FL_ANCILLARY_LINK)
    )
    return Graph(path, tuple(entities.values()), links, ancillaries)


def set_link(media: DeviceNode, link: Link, enabled: bool) -> None:
    """Enable or disable `link`, unless it is immutable. Raises `DeviceError`."""
    if link.is_immutable or link.is_enabled == enabled:
        return
    source, sink = (
        abi.media_pad_desc(entity=pad.entity.id, index=pad.index)
        for pad in (link.source, link.sink)
    )
    request = abi.media_link_desc(source, sink, abi.MEDIA_LNK_FL_ENABLED if enabled else 0)
    action = f"set the link from {link.source.entity.name} to {link.sink.entity.name}"
    media.ioctl(abi.MEDIA_IOC_SETUP_LINK, request, action)


@cache
def _open_persistent_node(path: Path, *_identity: int) -> DeviceNode:
    """Never closed: closing any handle on it would drop libcamera's lock in this process."""
    return DeviceNode(path)


def _get_node_path(major: int, minor: int) -> Path:
    return DEV / (CHARACTER_DEVICES / f"{major}:{minor}").resolve().name
