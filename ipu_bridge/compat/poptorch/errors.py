"""PopTorch's errors. Where it raises one of Python's own, ours is of that type too."""

from __future__ import annotations

from ipu_bridge import errors


class Error(errors.Error):
    """A model or a call that PopTorch's interface does not allow."""

    type = "poptorch_py_error"
    location = ""

    @property
    def message(self) -> str:
        return str(self)


class RecoverableError(Error):
    """Programs catch this to reset an IPU. Here a device's faults are `ipu_bridge.DeviceError`."""

    recovery_action = ""


class UnrecoverableError(Error):
    """Programs catch this for a broken IPU. Here a device's faults are `ipu_bridge.DeviceError`."""


class ConfigFileError(Error):
    """A file of options cannot be read or understood."""


class Misuse(Error, AssertionError):
    """What PopTorch checks with `assert`."""


class BadValue(Error, ValueError):
    """What PopTorch reports as a `ValueError`."""


class BadState(Error, RuntimeError):
    """What PopTorch reports as a `RuntimeError`."""


class BadAttribute(Error, AttributeError):
    """An option that does not exist, or that can no longer change."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Misuse(message)


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise Misuse(f"Unexpected type for {name}: it must be {kind.__name__}; got {value!r}.")


def createPoptorchError(msg: str) -> Error:
    return Error(msg)
