"""Sources that are another source with one change: trained weights, or inputs given as bytes."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import U8, Array, Dims
from ipu_bridge.frontends.byte_inputs import axis_order, take_bytes
from ipu_bridge.frontends.preprocess import by_input
from ipu_bridge.frontends.source import Source


class _Derived(Source):
    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.inputs, self.state, self.default_rows = inner.inputs, inner.state, inner.default_rows
        self.examples, self.example_shapes = inner.examples, inner.example_shapes
        self.convention, self.counters = inner.convention, inner.counters
        self.allows_other_sizes, self.has_weights = inner.allows_other_sizes, inner.has_weights
        self._latest: tuple[ir.Model, ir.Model] | None = None  # the inner graph, and ours

    @abc.abstractmethod
    def _changed(self, model: ir.Model) -> ir.Model:
        """A changed copy of the inner source's graph."""

    def _inner_shapes(self, shapes: Mapping[str, Dims]) -> Mapping[str, Dims]:
        return shapes

    def graph(self, shapes: Mapping[str, Dims], training: bool = False) -> ir.Model:
        model = self._inner.graph(self._inner_shapes(shapes), training)
        if self._latest is None or self._latest[0] is not model:
            self._latest = (model, self._changed(model))
        return self._latest[1]

    def output_shapes(self, shapes: Mapping[str, Dims]) -> list[Dims] | None:
        return self._inner.output_shapes(self._inner_shapes(shapes))

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        return self._inner.names_of(tensors)

    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        self._inner.write_back(weights, target)


class WithWeights(_Derived):
    """A source with other values for some of its weights."""

    def __init__(self, inner: Source, weights: Mapping[str, Array]) -> None:
        super().__init__(inner)
        self._weights = weights
        self.state = {
            name: own._replace(initial=weights.get(name, own.initial).astype(own.initial.dtype))
            for name, own in inner.state.items()
        }

    def _changed(self, model: ir.Model) -> ir.Model:
        return with_weights(model, self._weights)


def with_weights(model: ir.Model, weights: Mapping[str, Array]) -> ir.Model:
    """A copy of the model, in which the named initializers have these values."""
    copy = model.clone()
    for name, value in copy.graph.initializers.items():
        if name in weights and value.const_value is not None:
            data = weights[name].astype(value.const_value.dtype.numpy())
            value.const_value = ir.Tensor(data, name=name)
    return copy


class Preprocessed(_Derived):
    """A source whose image inputs are uint8, and are converted on the device."""

    def __init__(self, inner: Source, given: Any) -> None:
        super().__init__(inner)
        floats = [s.name for s in inner.inputs if s.dtype is not None and s.dtype.kind not in "biu"]
        self._steps = by_input(given, [name for name in floats if name not in inner.state])
        self.inputs = tuple(
            replace(spec, dtype=U8, shape=spec.shape and self._as_bytes(spec.name, spec.shape))
            if spec.name in self._steps
            else spec
            for spec in inner.inputs
        )
        if inner.example_shapes is None:
            self.graph({})  # so that steps that do not fit are refused at once
        else:
            self.examples = {}  # a live model's are of what the conversion gives
            self.example_shapes = {n: self._as_bytes(n, s) for n, s in inner.example_shapes.items()}

    def _order(self, name: str, rank: int) -> list[int]:
        return axis_order(rank, self._steps[name]) if name in self._steps else list(range(rank))

    def _as_bytes(self, name: str, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(shape[axis] for axis in np.argsort(self._order(name, len(shape))))

    def _inner_shapes(self, shapes: Mapping[str, Dims]) -> Mapping[str, Dims]:
        return {n: tuple(s[axis] for axis in self._order(n, len(s))) for n, s in shapes.items()}

    def _changed(self, model: ir.Model) -> ir.Model:
        copy = model.clone()
        for name, steps in self._steps.items():
            take_bytes(copy.graph, name, steps)
        return copy
