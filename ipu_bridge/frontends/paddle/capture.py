"""Capture a live `paddle.nn.Layer`: save it to a temporary folder, and check what was saved."""

from __future__ import annotations

import contextlib
import inspect
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import paddle

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like, to_iarray
from ipu_bridge.dialect import marks
from ipu_bridge.errors import CompileError, Error, Problem
from ipu_bridge.frontends.live import last_line, split_arguments
from ipu_bridge.frontends.paddle import dropout, reader
from ipu_bridge.frontends.paddle.location import ModelFiles

# Of the largest value. Both runs use the same kernels; a dropped operation differs by far more.
_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-4}  # by bytes per element
_TENSOR_TYPES = (paddle.Tensor, paddle.static.Variable, paddle.pir.Value)


def capture(
    layer: Any,
    examples: Mapping[str, Array],
    ends: Sequence[str],
    training: bool = False,
    in_eval_mode: Sequence[Any] = (),
) -> ir.Model:
    """Capture the layer, and compare the capture with an eager run.

    A capture for `training` is random, so it cannot be compared; make the other one first. The
    sublayers `in_eval_mode` do not train in it. The model is marked with the buffers that the
    forward changes.
    """
    label = type(layer).__name__
    with (
        tempfile.TemporaryDirectory() as folder,
        _borrowed(layer, training, in_eval_mode),
        dropout.made_explicit(layer) if training else contextlib.nullcontext(),
        paddle.set_grad_enabled(True) if training else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        prefix = Path(folder, "model")
        probes = {name: _varied(example) for name, example in examples.items()}
        with _blamed(label, "its forward fails on the example inputs"), _state_kept(layer):
            args, kwargs = split_arguments(layer.forward, _tensors(probes))
            before = _buffers(layer) if training else {}
            expected = _arrays(layer(*args, **kwargs))
            after = _buffers(layer) if training else {}
        if not expected:
            cause, way_out = (
                "its forward returns no tensor",
                "Return tensors, or lists or dicts of them.",
            )
            raise CompileError([Problem(label, "layer", cause, way_out)])
        with _blamed(label, "paddle.jit.save cannot export it"), _state_kept(layer):
            _save(layer, prefix, examples)
            captured = _arrays(paddle.jit.load(str(prefix))(*_tensors(probes).values()))
            del captured[len(captured) - len(probes) :]
        if not training and (difference := _difference(captured, expected)):
            cause = f"Paddle's export differs from the live layer: {difference}"
            way_out = (
                "The export can drop in-place operations, and writes through a view or at a tensor "
                "index of -1; assign each result to a new name. Randomness and state differ too."
            )
            raise CompileError([Problem(label, "layer", cause, way_out)])
        program = next(p for p in (Path(f"{prefix}.json"), Path(f"{prefix}.pdmodel")) if p.exists())
        files = ModelFiles(program, Path(f"{prefix}.pdiparams"))
        model = reader.read(files, ends, output_count=len(expected))
    written = {
        key: data
        for key, data in before.items()
        if not np.array_equal(data, after.get(key, data), equal_nan=True)
    }
    marks.WRITTEN_BUFFERS.set(model, written)
    return model


def run_eagerly(layer: Any, examples: Mapping[str, Array]) -> list[Array]:
    with (
        _borrowed(layer, False, ()),
        _blamed(type(layer).__name__, "its forward fails on the example inputs"),
        _state_kept(layer),
        paddle.no_grad(),
    ):
        args, kwargs = split_arguments(layer.forward, _tensors(examples))
        return _arrays(layer(*args, **kwargs))


def _buffers(layer: Any) -> dict[str, Array]:
    return {key: _arrays(b)[0] for key, b in layer.named_buffers() if b._is_initialized()}


def _save(layer: Any, prefix: Path, examples: Mapping[str, Array]) -> None:
    specs = {n: paddle.static.InputSpec(a.shape, a.dtype.name, n) for n, a in examples.items()}
    parameters = inspect.signature(layer.forward).parameters
    args, kwargs = split_arguments(layer.forward, specs)
    plain = [
        p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if len(args) > len(plain) or kwargs.keys() - {p.name for p in plain}:
        layer, args = _FromList(layer, len(args), list(kwargs)), [list(specs.values())]
    else:  # Paddle takes them by position, so parameters that are skipped get their defaults
        for parameter in plain[len(args) :]:
            if kwargs:
                args.append(kwargs.pop(parameter.name, parameter.default))
    hook = layer.register_forward_post_hook(_ports)
    try:
        paddle.jit.save(layer, str(prefix), input_spec=args)
    finally:
        hook.remove()


class _FromList(paddle.nn.Layer):  # type: ignore[misc]
    """The export cannot fill `*args` or keyword-only parameters itself."""

    def __init__(self, layer: Any, positional: int, keywords: list[str]) -> None:
        super().__init__()
        self.layer, self.positional, self.keywords = layer, positional, keywords
        self.training = layer.training

    def forward(self, tensors: Any) -> Any:
        named = {name: tensors[self.positional + i] for i, name in enumerate(self.keywords)}
        return self.layer(*tensors[: self.positional], **named)


def _ports(layer: Any, inputs: Any, results: Any) -> list[Any]:
    """Copies of the results, then of the inputs.

    The export drops a result that repeats another, and fails on an input that no result needs.
    """
    items = paddle.utils.flatten([results, inputs])
    return [paddle.assign(item) for item in items if isinstance(item, _TENSOR_TYPES)]


def held_in_eval_mode(layer: Any) -> list[Any]:
    """The sublayers that the user switched off within a layer that trains."""
    return [part for part in layer.sublayers() if layer.training and not part.training]


@contextlib.contextmanager
def _borrowed(layer: Any, training: bool, in_eval_mode: Sequence[Any]) -> Iterator[None]:
    """Put the layer in a mode, with plain `forward`s. Afterwards every attribute is as it was."""
    saved = [(part, dict(vars(part))) for part in layer.sublayers(include_self=True)]
    try:
        for part, attributes in saved:
            # After to_static, forward is tied to the shapes that it was given then.
            if function := getattr(attributes.get("forward"), "dygraph_function", None):
                bound = function if inspect.ismethod(function) else function.__get__(part)
                vars(part)["forward"] = bound
        (layer.train if training else layer.eval)()
        for part in in_eval_mode:
            part.training = False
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
    """Restore the buffers afterwards, since a forward may count its calls in one."""
    # A recurrent layer's dropout state has no memory to copy.
    buffers = [(b, b.clone()) for b in layer.buffers() if b._is_initialized()]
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
        if re.search(r"kernel with key \(CPU.*float16\)", str(error)):
            way_out = (
                "Paddle cannot run it in half precision on a CPU, so the capture cannot be "
                'checked. Compile layer.to(dtype="float32") with precision="fp16".'
            )
        raise CompileError(
            [Problem(label, "layer", f"{cause} ({last_line(error)})", way_out)]
        ) from error


def _varied(example: Array) -> Array:
    """The example, with noise if it is uniform, which would hide a dropped sum or product."""
    if example.dtype.kind != "f" or not example.size or example.min() != example.max():
        return example
    return np.asarray(example + np.random.default_rng(0).random(example.shape), example.dtype)


def _tensors(arrays: Mapping[str, Array]) -> dict[str, Any]:
    to_paddle = from_numpy_like(paddle.zeros([]))
    return {name: to_paddle(array) for name, array in arrays.items()}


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
