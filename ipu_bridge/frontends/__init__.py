"""From a source model to an `onnx_ir.Model` at the source's opset, with its weights in memory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ipu_bridge.errors import OptionError
from ipu_bridge.frontends import onnx_model


def read(source: Any) -> ir.Model:
    if isinstance(source, str | os.PathLike):
        return onnx_model.from_file(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return onnx_model.from_bytes(bytes(source))
    if isinstance(source, onnx.ModelProto):
        return onnx_model.from_proto(source)
    raise OptionError(
        f"Cannot compile an object of type {type(source).__name__}. "
        "Give an ONNX model as a path, bytes or a ModelProto."
    )
