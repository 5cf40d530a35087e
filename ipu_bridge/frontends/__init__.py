"""From a source model to an `onnx_ir.Model` at the source's opset."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.frontends import onnx_model
from ipu_bridge.frontends.paddle.location import locate


def read(
    source: Any,
    example_inputs: Any = None,
    input_shapes: Any = None,
    ends: Sequence[str] = (),
    mapped: bool = False,
) -> ir.Model:
    """A live model is captured at the shapes given. What follows the tensors `ends` may be lost.

    The result owns its weights, unless `mapped` lets them stay in the file for a short-lived use.
    """
    if isinstance(source, str | os.PathLike):
        return _from_path(Path(source), ends, mapped)
    if isinstance(source, bytes | bytearray | memoryview):
        return onnx_model.from_bytes(bytes(source))
    if isinstance(source, ir.Model):  # already read
        return source
    if isinstance(source, onnx.ModelProto):
        return onnx_model.from_proto(source)
    if _is_a(source, "paddle", "Layer"):
        from ipu_bridge.frontends.paddle.capture import capture

        return capture(source, example_inputs, input_shapes, ends)
    if _is_a(source, "torch", "Module"):
        from ipu_bridge.frontends import torch_module

        return torch_module.capture(source, example_inputs, input_shapes)
    raise OptionError(
        f"Cannot compile an object of type {type(source).__name__}. Give a model's path, ONNX as "
        "bytes or a ModelProto, a paddle.nn.Layer or a torch.nn.Module."
    )


def is_live(source: Any) -> bool:
    return _is_a(source, "paddle", "Layer") or _is_a(source, "torch", "Module")


def _is_a(source: Any, framework: str, class_name: str) -> bool:
    """A framework that was never imported has no objects, so it is not imported to ask."""
    module = sys.modules.get(framework)
    return module is not None and isinstance(source, getattr(module.nn, class_name))


def _from_path(path: Path, ends: Sequence[str], mapped: bool) -> ir.Model:
    try:
        if files := locate(path):
            from ipu_bridge.frontends.paddle import reader

            return reader.read(files, ends, mapped)
        return onnx_model.from_file(path)
    except OSError as error:
        raise FileError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
