"""From a source model to an `onnx_ir.Model` at the source's opset."""

from __future__ import annotations

import abc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.frontends import tinymaix
from ipu_bridge.frontends.onnx import reader as onnx_reader
from ipu_bridge.frontends.paddle.location import locate


class Provider(abc.ABC):
    """A source from a layer above, such as a trainer, that makes its own graph."""

    @property
    @abc.abstractmethod
    def _own_examples(self) -> Any:
        """Inputs to use when none are given, if the graph is made for one shape; else None."""

    @abc.abstractmethod
    def _provide(self, example_inputs: Any, input_shapes: Any) -> ir.Model: ...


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
        return onnx_reader.from_bytes(bytes(source))
    if isinstance(source, Provider):
        return source._provide(example_inputs, input_shapes)
    if isinstance(source, ir.Model):  # already read
        return source
    if isinstance(source, onnx.ModelProto):
        return onnx_reader.from_proto(source)
    if is_paddle_layer(source):
        from ipu_bridge.frontends.paddle.capture import capture

        return capture(source, example_inputs, input_shapes, ends)
    if _is_a(source, "torch", "Module"):
        from ipu_bridge.frontends.torch import capture as torch_capture

        return torch_capture.capture(source, example_inputs, input_shapes)
    raise OptionError(
        f"Cannot compile an object of type {type(source).__name__}. Give a model's path, ONNX as "
        "bytes or a ModelProto, a paddle.nn.Layer or a torch.nn.Module."
    )


def is_live(source: Any) -> bool:
    if isinstance(source, Provider):
        return source._own_examples is not None
    return is_paddle_layer(source) or _is_a(source, "torch", "Module")


def default_examples(source: Any) -> Any:
    return source._own_examples if isinstance(source, Provider) else None


def is_paddle_layer(source: Any) -> bool:
    return _is_a(source, "paddle", "Layer")


def _is_a(source: Any, framework: str, class_name: str) -> bool:
    """A framework that was never imported has no objects, so it is not imported to ask."""
    module = sys.modules.get(framework)
    return module is not None and isinstance(source, getattr(module.nn, class_name))


def _from_path(path: Path, ends: Sequence[str], mapped: bool) -> ir.Model:
    if path.suffix.lower() == ".ipub":
        raise OptionError(f"{path} is already compiled. Open it with ipu_bridge.load.")
    try:
        if path.suffix.lower() == ".tmdl":
            return tinymaix.read(path)
        if files := locate(path):
            from ipu_bridge.frontends.paddle import reader

            return reader.read(files, ends, mapped)
        return onnx_reader.from_file(path)
    except OSError as error:
        raise FileError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
