"""ONNX Runtime's Python interface: `import ipu_bridge.compat.onnxruntime as ort`.

Tensors in the host's memory and the enumerations are ONNX Runtime's own.
"""

from __future__ import annotations

from typing import NoReturn

from onnxruntime import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtValue,
    __version__,
    disable_telemetry_events,
    get_version_string,
    set_default_logger_severity,
    set_default_logger_verbosity,
)

from ipu_bridge.compat.missing import not_provided
from ipu_bridge.compat.onnxruntime.binding import IOBinding
from ipu_bridge.compat.onnxruntime.description import ModelMetadata, NodeArg
from ipu_bridge.compat.onnxruntime.options import RunOptions, SessionOptions
from ipu_bridge.compat.onnxruntime.providers import get_available_providers
from ipu_bridge.compat.onnxruntime.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

get_all_providers = get_available_providers


def get_device() -> str:
    """Programs ask this to learn where to put their tensors, and those stay on the host."""
    return "CPU"


def __getattr__(name: str) -> NoReturn:
    raise not_provided("onnxruntime", name)
