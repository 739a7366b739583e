"""Voice-coil drivers on I2C. Registers follow Linux's dw9714, dw9807-vcm and ak7375 drivers.

`i2c` is a `machine.I2C`, whose calls raise `OSError` when the chip does not answer.
"""

import time

MAX_BUSY_POLLS = 10


class VcmDriver:
    """Subclasses have `wake()`, `write(code)`, and `probe()`, which raises without an ACK."""

    max_code = 1023
    rest_code = 0

    def __init__(self, i2c, address: int) -> None:
        self._i2c = i2c
        self._address = address

    def _write_bytes(self, *data: int) -> None:
        # A missing chip raises, but one that refuses a data byte only shortens the count.
        if self._i2c.writeto(self._address, bytes(data)) != len(data):
            raise OSError("write refused")


class Dw9714(VcmDriver):
    """It has no registers: a 16-bit word holds power-down, the code and a slew mode."""

    name = "dw9714"

    def wake(self) -> None:
        """Any word with its top bit clear powers it up."""

    def write(self, code: int) -> None:
        self._write_bytes(code >> 4, code << 4 & 0xFF)

    def probe(self) -> None:
        self._i2c.readfrom(self._address, 2)


class Dw9807(VcmDriver):
    name = "dw9807"
    CONTROL, POSITION, STATUS = 0x02, 0x03, 0x05

    def wake(self) -> None:
        self._write_bytes(self.CONTROL, 0x00)
        time.sleep(0.001)

    def write(self, code: int) -> None:
        self.probe()
        self._write_bytes(self.POSITION, code >> 8, code & 0xFF)

    def probe(self) -> None:
        """A busy chip would drop a write, so wait for it."""
        for _ in range(MAX_BUSY_POLLS):
            self._write_bytes(self.STATUS)
            if not self._i2c.readfrom(self._address, 1)[0]:
                return
            time.sleep(0.001)
        raise OSError("busy")


class Dw9817(Dw9807):
    """A DW9807 that drives both ways from the middle."""

    name = "dw9817"
    rest_code = 512


class Ak7375(VcmDriver):
    name = "ak7375"
    max_code = 4095
    POSITION, CONTROL = 0x00, 0x02

    def wake(self) -> None:
        self._write_bytes(self.CONTROL, 0x00)

    def write(self, code: int) -> None:
        self._write_bytes(self.POSITION, code >> 4, code << 4 & 0xFF)

    def probe(self) -> None:
        self.wake()


VCM_DRIVERS = {chip.name: chip for chip in (Dw9714, Dw9807, Dw9817, Ak7375)}
