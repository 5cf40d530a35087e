"""What capturing a live Paddle layer and a live torch module have in common."""

from __future__ import annotations

import abc
import copy
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.checks import as_shape
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.source import Source
from ipu_bridge.interface.arguments import by_input
from ipu_bridge.interface.rows import repeated_to
from ipu_bridge.interface.signature import TensorSpec

_KEPT_CAPTURES = 4  # each holds a copy of the weights


def is_paddle_layer(given: Any) -> bool:
    return _is_a(given, "paddle", "Layer")


def is_torch_module(given: Any) -> bool:
    return _is_a(given, "torch", "Module")


def _is_a(given: Any, framework: str, class_name: str) -> bool:
    """A framework that was never imported has no objects, so it is not imported to ask."""
    module = sys.modules.get(framework)
    return module is not None and isinstance(given, getattr(module.nn, class_name))


class LiveSource(Source):
    """A model in memory. It is captured for each set of shapes, on its examples resized to them."""

    def __init__(self, model: Any, example_inputs: Any, input_shapes: Any) -> None:
        self.model = model
        examples = named_examples(model.forward, example_inputs, input_shapes)
        self._use(examples, are_real=example_inputs is not None)

    def _use(self, examples: Mapping[str, Array], are_real: bool) -> None:
        self._arguments = examples
        self.examples = examples if are_real else {}
        self.example_shapes = {name: x.shape for name, x in examples.items()}
        self.inputs = tuple(TensorSpec(n, (None,) * x.ndim, x.dtype) for n, x in examples.items())
        self._captures: dict[Hashable, ir.Model] = {}

    def with_examples(self, example_inputs: Any, input_shapes: Any) -> Self:
        other = copy.copy(self)
        if example_inputs is not None:
            other._use(named_examples(self.model.forward, example_inputs, None), are_real=True)
        elif input_shapes:
            specs = {spec.name: spec for spec in self.inputs}
            given = by_input("input_shapes", specs, input_shapes).items()
            shapes = {name: as_shape(name, shape) for name, shape in given}
            other._use(self._resized(shapes), are_real=False)
        return other

    def graph(self, shapes: Mapping[str, Dims], training: bool = False) -> ir.Model:
        examples = self._resized(shapes)
        key = (training, *(x.shape for x in examples.values()))
        if key not in self._captures:
            captured = self._capture(examples, training)
            self._captures = dict(list(self._captures.items())[1 - _KEPT_CAPTURES :])
            self._captures[key] = captured
        return self._captures[key]

    def output_shapes(self, shapes: Mapping[str, Dims]) -> list[Dims]:
        return [result.shape for result in self._run_eagerly(self._resized(shapes))]

    def _resized(self, shapes: Mapping[str, Dims]) -> dict[str, Array]:
        return {n: repeated_to(x, shapes.get(n, x.shape)) for n, x in self._arguments.items()}

    @abc.abstractmethod
    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model: ...

    @abc.abstractmethod
    def _run_eagerly(self, examples: Mapping[str, Array]) -> list[Array]:
        """The model's own results in inference mode. It is left as it was."""


def named_examples(
    forward: Callable[..., Any], example_inputs: Any, input_shapes: Any
) -> dict[str, Array]:
    """Copies of the examples by input name, in the order of `forward`'s parameters."""
    parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if example_inputs is None:
        if not input_shapes or not isinstance(input_shapes, Mapping):
            raise OptionError("A live model needs example_inputs, or input_shapes by name.")
        rng = np.random.default_rng(0)
        example_inputs = {
            name: rng.random(as_shape(name, shape), np.float32)
            for name, shape in input_shapes.items()
        }
    elif not isinstance(example_inputs, Mapping):
        tensors = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
        names += [f"input_{index}" for index in range(len(names), len(tensors))]
        example_inputs = dict(zip(names, tensors, strict=False))
    order = list(example_inputs)
    if set(order) <= set(names):  # otherwise the names are the user's own, for the first parameters
        order.sort(key=names.index)
    return {name: np.array(to_iarray(example_inputs[name]).numpy()) for name in order}


def split_arguments(
    forward: Callable[..., Any], examples: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Arguments are positional as far as possible, and by keyword after one that is left out."""
    parameters = inspect.signature(forward).parameters
    positional = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
    count = len(examples)
    if examples.keys() <= parameters.keys():
        count = sum(name == given for name, given in zip(positional, examples, strict=False))
    items = list(examples.items())
    return [value for _, value in items[:count]], dict(items[count:])


def last_line(error: Exception) -> str:
    """The cause of a framework's error, without the pages of advice around it."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if "Error" in line] or lines[:1] or [""]
    return f"{type(error).__name__}: {causes[-1][:400].rstrip('.')}"
