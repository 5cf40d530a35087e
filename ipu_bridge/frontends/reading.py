"""Tell what kind of source a user gave, and open it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.files import as_path
from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.frontends import contents, tinymaix
from ipu_bridge.frontends.live import is_paddle_layer, is_torch_model
from ipu_bridge.frontends.onnx import reader as onnx_reader
from ipu_bridge.frontends.paddle.location import ModelFiles, locate
from ipu_bridge.frontends.paddle.static_program import as_static_program
from ipu_bridge.frontends.source import Provider, Source
from ipu_bridge.frontends.stored import StoredSource
from ipu_bridge.frontends.weightless import open_weightless

if TYPE_CHECKING:
    from ipu_bridge.frontends.paddle.reader import SavedModel


def open_source(
    given: Any,
    example_inputs: Any = None,
    input_shapes: Any = None,
    ends: Sequence[str] = (),
    training: bool = False,
    weightless: bool = False,
) -> Source:
    """Only a live model needs examples or shapes. What follows the tensors `ends` may be lost.

    A source that lacks weights is refused, unless `weightless` says that it will only be planned.
    """
    if example_inputs is not None and input_shapes:
        raise OptionError("Give input_shapes or example_inputs, not both.")
    if isinstance(given, Provider):
        return given._as_source(example_inputs, input_shapes)
    if found := open_weightless(given, example_inputs, input_shapes, weightless):
        return found
    if is_paddle_layer(given):
        from ipu_bridge.frontends.paddle.layer_source import LayerSource

        return LayerSource(given, example_inputs, input_shapes, ends, training)
    if is_torch_model(given):
        if training:
            from ipu_bridge.frontends.torch.trained_source import TrainedModuleSource

            return TrainedModuleSource(given, example_inputs, input_shapes)
        from ipu_bridge.frontends.torch.module_source import ModuleSource

        return ModuleSource(given, example_inputs, input_shapes)
    with rare_collections():
        stored = _stored(given, ends, mapped=False, weightless=weightless)
        if isinstance(stored, ir.Model):
            return StoredSource(stored, training)
        from ipu_bridge.frontends.paddle.saved_source import SavedSource

        return SavedSource(stored, ends, training)


@rare_collections()
def read(given: Any, ends: Sequence[str] = (), mapped: bool = False) -> ir.Model:
    """A file, or a graph in memory.

    The result owns its weights, unless `mapped` lets them stay in the file for a short-lived use.
    """
    stored = _stored(given, ends, mapped)
    return stored if isinstance(stored, ir.Model) else stored.to_onnx(ends)


def _stored(
    given: Any, ends: Sequence[str], mapped: bool, weightless: bool = False
) -> ir.Model | SavedModel:
    if static := as_static_program(given):
        from ipu_bridge.frontends.paddle import static_reader

        return static_reader.load(static, ends)
    with _naming_unreadable_files():
        if isinstance(given, str | os.PathLike):
            given = contents.model_path(as_path(given))
        if files := _paddle_files(given):
            from ipu_bridge.frontends.paddle import reader

            return reader.load(files, mapped)
        if isinstance(given, Path):
            return _from_path(given, weightless)
    if isinstance(given, bytes | bytearray | memoryview):
        return onnx_reader.from_bytes(bytes(given), weightless)
    if isinstance(given, ir.Model):
        return given.clone()
    if isinstance(given, onnx.ModelProto):
        return onnx_reader.from_proto(given, weightless=weightless)
    raise OptionError(
        f"Cannot compile an object of type {type(given).__name__}. Give a model's path, ONNX as "
        "bytes or a ModelProto, Paddle's (program, weights), a paddle.nn.Layer, a "
        "torch.nn.Module or an ExportedProgram."
    )


def _paddle_files(given: Any) -> ModelFiles | None:
    if isinstance(given, tuple | list):
        if len(given) != 2:
            raise OptionError(
                f"A Paddle model is a pair, (program, weights); got {len(given)} items."
            )
        program, weights = given
        files = ModelFiles(
            _path_or_bytes(program), None if weights is None else _path_or_bytes(weights)
        )
    elif isinstance(given, Path) and (found := locate(given)):
        files = found
    else:
        return None
    if isinstance(files.program, Path):
        contents.refuse_other_formats(files.program, "a Paddle program")
    return files


def _path_or_bytes(given: Any) -> Path | bytes:
    return bytes(given) if isinstance(given, bytes | bytearray | memoryview) else as_path(given)


def _from_path(path: Path, weightless: bool) -> ir.Model:
    if path.suffix.lower() == ".ipub":
        raise OptionError(f"{path} is already compiled. Open it with ipu_bridge.load.")
    if path.suffix.lower() == ".tmdl":
        return tinymaix.read(path)
    contents.refuse_other_formats(path, "an ONNX model")
    return onnx_reader.from_file(path, weightless)


@contextlib.contextmanager
def _naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot read {error.filename or 'the model'}: {error.strerror}."
        ) from error
