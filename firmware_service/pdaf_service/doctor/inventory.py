"""The attached devices. Only media nodes are opened, so no lens or serial port is activated."""

from contextlib import suppress
from dataclasses import dataclass, field

from serial.tools import list_ports

from pdaf_hw.drivers.v4l2.discovery import MediaSource, find_graph_sources, list_media_paths
from pdaf_hw.drivers.v4l2.media import read_graph
from pdaf_hw.errors import DeviceError, InputError
from pdaf_hw.module import find_module_for_sensor

Row = dict[str, str | None]


@dataclass(frozen=True)
class Inventory:
    cameras: list[Row] = field(default_factory=list)
    lenses: list[Row] = field(default_factory=list)
    ports: list[Row] = field(default_factory=list)


def list_devices() -> Inventory:
    """Return the cameras, VCMs and serial ports of this machine."""
    inventory = Inventory()
    for path in list_media_paths():
        # The check of permissions reports a graph that cannot be opened.
        with suppress(DeviceError):
            for source in find_graph_sources(read_graph(path)):
                inventory.cameras.append(_describe_camera(source))
                if source.lens and source.lens_node:
                    inventory.lenses.append(
                        {
                            "device": str(source.lens_node),
                            "driver": source.lens.name,
                            "camera": str(source.sensor.node),
                        }
                    )
    for port in sorted(list_ports.comports()):
        description = None if port.description == "n/a" else port.description
        inventory.ports.append(
            {"device": port.device, "description": description, "serial": port.serial_number}
        )
    return inventory


def _describe_camera(source: MediaSource) -> Row:
    module_name = None
    with suppress(InputError):
        module_name = find_module_for_sensor(source.sensor_name).name
    return {
        "device": str(source.sensor.node),
        "sensor": source.sensor_name,
        "receiver": source.receiver.name if source.receiver else None,
        "module": module_name,
    }
