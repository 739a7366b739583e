"""The serial-to-VCM bridge. MicroPython runs this file when the Pico starts."""

import select
import sys

import machine
import micropython
import settings
from link import Link
from vcm_drivers import VCM_DRIVERS

WATCHDOG_MS = 2000


def serve_requests() -> None:
    sda, scl = machine.Pin(settings.SDA_PIN), machine.Pin(settings.SCL_PIN)
    i2c = machine.I2C(settings.I2C_BUS, sda=sda, scl=scl, freq=settings.I2C_HZ)
    chip = VCM_DRIVERS[settings.CHIP.lower()](i2c, settings.I2C_ADDRESS)
    link = Link(chip, settings.CODE_RANGE)
    if settings.UART is None:
        source, sink = sys.stdin.buffer, sys.stdout.buffer
    else:
        source = sink = machine.UART(settings.UART, settings.BAUD)
    poller = select.poll()
    poller.register(source, select.POLLIN)
    watchdog = None
    while True:
        if poller.poll(WATCHDOG_MS // 4):
            byte = source.read(1)
            if byte == b"":
                return
            reply = link.feed(byte or b"")
            if reply:
                sink.write(reply)
                if watchdog is None:
                    # Ctrl-C stays enabled until the first request, so that mpremote can connect.
                    micropython.kbd_intr(-1)
                    watchdog = machine.WDT(timeout=WATCHDOG_MS)
        if watchdog:
            watchdog.feed()


serve_requests()
