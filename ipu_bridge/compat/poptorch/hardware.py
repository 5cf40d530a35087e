"""What IPUs this machine has."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ipu_bridge.compat.poptorch.errors import require
from ipu_bridge.errors import DeviceError
from ipu_bridge.runtime.popart import sdk


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether there is a device of this many real IPUs. A simulator does not count."""
    return bool(_devices(num_ipus))


def ipuHardwareVersion() -> int:
    """1, 2 or 21 for the architectures ipu1, ipu2 and ipu21, and -1 for any other."""
    devices = _devices(1)
    require(devices, "No IPU hardware available on this system; see `ipu_bridge devices`.")
    version = devices[0].architecture.removeprefix("ipu")
    return int(version) if version.isdecimal() else -1


def has_sdk() -> bool:
    try:
        sdk.driver()
    except DeviceError:
        return False
    return True


def environment_asks_for_model() -> bool:
    names = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")
    return any(os.environ.get(name, "0") not in ("", "0") for name in names)


def _devices(ipus: int) -> Sequence[Any]:
    try:
        return [] if environment_asks_for_model() else sdk.driver().list_devices(ipus)
    except DeviceError:
        return []
