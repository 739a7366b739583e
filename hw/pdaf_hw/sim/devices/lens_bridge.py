"""The bridge's firmware, on a fake I2C bus, behind a real pseudo-terminal."""

import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from pdaf_hw.sim.devices.pty_device import SerialDevice

# A wheel carries hw/bridge inside this package; a checkout has it beside the package.
_PACKAGED = Path(__file__).parents[1] / "firmware"
FIRMWARE_DIRECTORY = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "bridge"
I2C_ADDRESS = 0x0C


@cache
def load_firmware(name: str) -> dict[str, Any]:
    """Return the globals of one of the firmware's files, which are not importable modules."""
    return runpy.run_path(str(FIRMWARE_DIRECTORY / f"{name}.py"))


class FakeAk7375:
    """A bus with one AK7375 on it. Like the chip, it ignores positions while in standby."""

    def __init__(self, drive: Callable[[int], None]) -> None:
        self._drive = drive
        self._active = False

    def writeto(self, address: int, data: bytes) -> int:
        if address != I2C_ADDRESS:
            raise OSError("no such device")
        if data[0] == 0x02:
            self._active = data[1] == 0x00
        elif data[0] == 0x00 and self._active:
            self._drive(int.from_bytes(data[1:], "big") >> 4)
        return len(data)


class SimBridge(SerialDevice):
    """Open `port` with `SerialLens`. `drive(code)` runs on the bridge's thread, before the reply.

    Like the real bridge it writes its starting `position` when it is first asked for it.
    """

    def __init__(self, drive: Callable[[int], None], code_range: tuple[int, int], position: int):
        self.cable: Callable[[bytes], bytes] = bytes
        """A filter on the bytes in both directions. Replace it to corrupt or drop them."""
        self._drive, self._code_range, self._start_code = drive, code_range, position
        self.reboot()
        super().__init__("sim-bridge")
        self._listen()

    def reboot(self) -> None:
        """Reset all state, as after a power cycle."""
        chip = load_firmware("vcm_drivers")["Ak7375"](FakeAk7375(self._drive), I2C_ADDRESS)
        self._link = load_firmware("link")["Link"](chip, self._code_range, self._start_code)

    def _receive(self, data: bytes) -> None:
        reply = self._link.feed(self.cable(data))
        self._send(self.cable(reply))
