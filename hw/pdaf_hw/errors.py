"""Errors that are reported to the user without a traceback. Any other exception is a bug."""


class PdafError(Exception):
    """`message` states what is wrong; `hint`, if set, states how to correct it."""

    def __init__(self, message: str, hint: str | None = None):
        super().__init__(message)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InputError(PdafError, ValueError):
    """An argument, setting or file is invalid."""


class DeviceError(PdafError, OSError):
    """A camera or lens is missing, silent or garbled. Reopening it may clear the error."""


class CameraStoppedError(DeviceError):
    """The application that owns the camera has stopped it. Capturing may be retried."""
