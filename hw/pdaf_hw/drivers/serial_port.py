"""Exclusive access to a serial port."""

import errno
import os
import termios

import serial

from pdaf_hw.errors import DeviceError


def open_serial_port(port: str, baud: int, timeout_s: float) -> serial.Serial:
    """Open and lock `port`, with `timeout_s` for reads and writes.

    Raises `DeviceError`, whose `errno` is `EBUSY` if another process holds the lock.
    """
    try:
        return serial.Serial(port, baud, timeout=timeout_s, write_timeout=timeout_s, exclusive=True)
    except (OSError, termios.error) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EAGAIN, errno.EBUSY):
            number, message = errno.EBUSY, "in use by another program"
        else:
            message = os.strerror(number) if number else "not a serial port"
        device_error = DeviceError(f"{port}: {message}")
        device_error.errno = number
        raise device_error from None
