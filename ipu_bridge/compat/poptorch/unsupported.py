"""PopTorch's public names that we do not support. They can be imported, and fail when used."""

from __future__ import annotations

from typing import Any, NoReturn

from ipu_bridge.compat.missing import not_provided
from ipu_bridge.compat.poptorch.errors import Error

WAYS_OUT = {
    "custom_op": "Write the operation with torch's own.",
    "CPU": "Call that code outside the model.",
    "ctc_beam_search_decoder": "Return the probabilities, and decode them on the host.",
    "fps": "Sample the points before calling the model.",
    "nearest": "Use torch.cdist and argmin.",
    "Attribute": "It only labels operations for Graphcore's profiler, so leave it out.",
    "LegacyBeginBlockFn": "Use BeginBlock.",
    "accessAttributes": "Call destroy() on the compiled model, and then read the attributes.",
    "getIpuTensorId": "Tensors stay on the host, and have no such number.",
    "importPoptorchMetadataFromFile": "Wrap the model again, and call loadExecutable.",
    "registerGeometricCustomArgParsers": "Use registerCustomArgParser.",
    "poptorchAtExit": "Devices are released at exit without it.",
    "print": "Use Python's print.",
}


def stand_in(name: str) -> type:
    """A class, so that a program may also name it in annotations and derive from it."""
    if name not in WAYS_OUT:
        raise not_provided("poptorch", name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Error(f"ipu_bridge does not support poptorch.{name}. {WAYS_OUT[name]}")

    return type(name, (), {"__new__": refuse})
