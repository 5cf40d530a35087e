"""Choose where a model runs."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_bridge.errors import DeviceError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.options import DEVICES, one_of
from ipu_bridge.runtime.backend import Session
from ipu_bridge.runtime.simulator import SimulatorSession

_NO_DRIVER = "this installation has no PopART driver"


@dataclass(frozen=True)
class Device:
    kind: str  # "ipu", "ipu_model" or "simulator"

    def open(self, executable: Executable) -> Session:
        return SimulatorSession(executable.model.graph)


SIMULATOR = Device("simulator")


@dataclass(frozen=True)
class Finding:
    kind: str
    available: bool
    detail: str


def survey() -> list[Finding]:
    """Each kind of device, the best first."""
    return [
        Finding("ipu", False, _NO_DRIVER),
        Finding("ipu_model", False, _NO_DRIVER),
        Finding("simulator", True, "built in; runs on the CPU and is not Graphcore's IPU Model"),
    ]


def choose(request: str) -> Device:
    one_of("device", request, DEVICES)
    found = next(f for f in survey() if f.kind == request or (request == "auto" and f.available))
    if not found.available:
        raise DeviceError(
            f"The device {request!r} is not available: {found.detail}. Use the simulator, or give "
            "the file from export_onnx to a PopART session."
        )
    return Device(found.kind)
