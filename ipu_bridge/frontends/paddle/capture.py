"""Capture a live `paddle.nn.Layer`: save it to a temporary folder, and check what was saved."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import paddle

from ipu_bridge.dialect.values import Array
from ipu_bridge.errors import CompileError, Error, Problem
from ipu_bridge.frontends.live import last_line, named_examples, split_arguments
from ipu_bridge.frontends.paddle import reader
from ipu_bridge.frontends.paddle.location import ModelFiles
from ipu_bridge.tensors import from_numpy_like, to_iarray

# Of the largest value. Both runs use the same kernels; a dropped operation differs by far more.
_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-4}  # by bytes per element


def capture(layer: Any, example_inputs: Any, input_shapes: Any, ends: Sequence[str]) -> ir.Model:
    label = type(layer).__name__
    with tempfile.TemporaryDirectory() as folder, _borrowed(layer), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prefix = Path(folder, "model")
        examples = named_examples(layer.forward, example_inputs, input_shapes)
        probes = {name: _telling(example) for name, example in examples.items()}
        with _blamed(label, "its forward fails on the example inputs"), _state_kept(layer):
            args, kwargs = split_arguments(layer.forward, _tensors(probes))
            expected = _arrays(layer(*args, **kwargs))
        with _blamed(label, "paddle.jit.save cannot export it"), _state_kept(layer):
            paddle.jit.save(layer, str(prefix), input_spec=_specs(layer, examples))
            captured = _arrays(paddle.jit.load(str(prefix))(*_tensors(probes).values()))
        if difference := _difference(captured, expected):
            cause = f"Paddle's export differs from the live layer: {difference}"
            way_out = (
                "The export can drop in-place operations and arithmetic that is returned directly "
                "from an input; assign each result to a new name. Randomness differs too."
            )
            raise CompileError([Problem(label, "layer", cause, way_out)])
        program = next(p for p in (Path(f"{prefix}.json"), Path(f"{prefix}.pdmodel")) if p.exists())
        return reader.read(ModelFiles(program, Path(f"{prefix}.pdiparams")), ends)


@contextlib.contextmanager
def _borrowed(layer: Any) -> Iterator[None]:
    """In eval mode and with plain `forward`s; afterwards every attribute is as it was."""
    saved = [(part, dict(vars(part))) for part in layer.sublayers(include_self=True)]
    try:
        for part, attributes in saved:
            # After to_static, forward is tied to the shapes that it was given then.
            if function := getattr(attributes.get("forward"), "dygraph_function", None):
                bound = function if inspect.ismethod(function) else function.__get__(part)
                vars(part)["forward"] = bound
        layer.eval()
        yield
    finally:
        for part, attributes in saved:
            vars(part).clear()
            vars(part).update(attributes)
        (layer.train if layer.training else layer.eval)()  # these also set a global mode
        for part, attributes in saved:
            part.training = attributes["training"]


@contextlib.contextmanager
def _state_kept(layer: Any) -> Iterator[None]:
    """A forward may count its calls in a buffer."""
    buffers = [(buffer, buffer.clone()) for buffer in layer.buffers()]
    tables = [(part._buffers, dict(part._buffers)) for part in layer.sublayers(include_self=True)]
    try:
        yield
    finally:
        for table, entries in tables:
            table.update(entries)
        with paddle.no_grad():
            for buffer, before in buffers:
                paddle.assign(before, buffer)


@contextlib.contextmanager
def _blamed(label: str, cause: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the user's own code runs here
        way_out = "Check the inputs: input_shapes means float32, and example_inputs any dtype."
        raise CompileError(
            [Problem(label, "layer", f"{cause} ({last_line(error)})", way_out)]
        ) from error


def _telling(example: Array) -> Array:
    """All zeros or all ones would hide a dropped addition or multiplication."""
    if example.dtype.kind != "f" or not example.size or example.min() != example.max():
        return example
    return np.asarray(example + np.random.default_rng(0).random(example.shape), example.dtype)


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Any]:
    to_paddle = from_numpy_like(paddle.zeros([]))
    return {name: to_paddle(array.copy()) for name, array in arrays.items()}


def _specs(layer: Any, examples: Mapping[str, Array]) -> list[Any]:
    """Paddle takes them by position, so parameters that are skipped get their defaults."""
    specs = {n: paddle.static.InputSpec(a.shape, a.dtype.name, n) for n, a in examples.items()}
    args, kwargs = split_arguments(layer.forward, specs)
    for name, parameter in list(inspect.signature(layer.forward).parameters.items())[len(args) :]:
        if kwargs:
            args.append(kwargs.pop(name, parameter.default))
    return args


def _arrays(results: Any) -> list[Array]:
    tensors = (item for item in paddle.utils.flatten(results) if isinstance(item, paddle.Tensor))
    return [np.array(to_iarray(tensor).numpy()) for tensor in tensors]


def _difference(captured: Sequence[Array], expected: Sequence[Array]) -> str | None:
    if len(captured) != len(expected):
        return f"it has {len(captured)} outputs, not {len(expected)}"
    for index, (got, wanted) in enumerate(zip(captured, expected, strict=True)):
        if got.shape != wanted.shape:
            return f"output {index} has shape {got.shape}, not {wanted.shape}"
        tolerance = 0 if wanted.dtype.kind in "biu" else _TOLERANCE.get(wanted.itemsize, 0)
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if not np.allclose(got, wanted, 0, tolerance * largest, equal_nan=True):
            return f"output {index} is off by up to {np.abs(got - wanted).max():.3g}"
    return None
