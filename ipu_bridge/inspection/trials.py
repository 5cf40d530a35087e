"""Compile and run a source on the user's examples, apart from any model that a user holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ipu_bridge.base.dtypes import F16, Array
from ipu_bridge.base.tensors import IArray, Strings
from ipu_bridge.compiler import state
from ipu_bridge.compiler.building import build_variant
from ipu_bridge.compiler.request import Request
from ipu_bridge.dialect.loops import bodies_in
from ipu_bridge.dialect.values import dtype, origins
from ipu_bridge.errors import OptionError
from ipu_bridge.executable.executable import Variant
from ipu_bridge.frontends.source import Source
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.rows import repeated_to


@dataclass(frozen=True)
class Trial:
    """The examples as micro-batches of one shape. Any state is an ordinary input and output."""

    source: Source
    request: Request
    feeds: Sequence[Mapping[str, Array]]  # each in the order of the source's inputs

    @property
    def samples(self) -> list[list[IArray]]:
        return [list(map(_tensor, feeds.values())) for feeds in self.feeds]

    def variant(self, **options: Any) -> Variant:
        """The source compiled for the samples, with these options changed."""
        shapes = {name: x.shape for name, x in self.feeds[0].items()}
        return build_variant(self.source, self.request.with_options(**options), shapes)

    def in_float32(self) -> Variant:
        """The source computed in float32, even where it is written in half precision."""
        variant = self.variant(precision="fp32", weights="float")
        outer = variant.device_nodes
        nodes = [*outer, *(node for loop in outer for body in bodies_in(loop) for node in body)]
        if any(dtype(value) == F16 for node in nodes for value in node.outputs):
            every_type = {origin.op_type for node in nodes for origin in origins(node)}
            kept = tuple(sorted(every_type))
            variant = self.variant(precision="fp16", keep_fp32=kept, weights="float")
        # A layer's values are handed on in the dtype that it names.
        layers = (
            layer._replace(dtype="float32") if layer.dtype == F16.name else layer
            for layer in variant.layers
        )
        return replace(variant, layers=tuple(layers))


def trial_of(source: Source, request: Request, purpose: str) -> Trial:
    """`purpose` begins the error that asks for examples."""
    if missing := [name for name in request.declared if name not in request.examples]:
        raise OptionError(
            f"{purpose} needs real sample values of {missing}: give example_inputs, or "
            "--input to the command."
        )
    batching = replace(request.batching, micro_batches=1)
    every = []
    for arrays in _micro_batches(batching, [request.examples[name] for name in request.declared]):
        padded = batching.padded(list(map(_tensor, arrays)))
        every.append({name: x.numpy() for name, x in zip(request.declared, padded, strict=True)})
    shapes = state.state_shapes(source, request, {name: x.shape for name, x in every[0].items()})
    for name, initial in state.initial_values(request, shapes).items():
        for feeds in every:
            feeds[name] = repeated_to(request.examples.get(name, initial), initial.shape)
    plain = replace(request, state={}, dump=None)
    plain = plain.with_options(batches_per_step=1, replicas=1, batch_size=None)
    order = [spec.name for spec in source.inputs if spec.name in every[0]]
    return Trial(source, plain, [{name: feeds[name] for name in order} for feeds in every])


def _tensor(array: Array) -> IArray:
    return cast(IArray, Strings(array)) if array.dtype == object else IArray(array)


def _micro_batches(batching: Batching, arrays: Sequence[Array]) -> list[list[Array]]:
    """Every row of the examples. The first rows come again to fill the last micro-batch."""
    rows, divided = batching.batch_size or 0, set(range(len(arrays)))
    for dimension in batching.dimensions:
        by_row = {position for position, axis in dimension.axes if axis == 0}
        if len(by_row) == len(dimension.axes) and len(arrays[min(by_row)]) > dimension.sizes[-1]:
            rows, divided = dimension.sizes[-1], by_row
    if not rows:
        return [list(arrays)]
    arrays = [
        x if index not in divided or (x.ndim and x.size) else repeated_to(x, (rows, *x.shape[1:]))
        for index, x in enumerate(arrays)
    ]
    return [
        [
            x[np.arange(start, start + rows) % len(x)] if index in divided else x
            for index, x in enumerate(arrays)
        ]
        for start in range(0, max(len(arrays[index]) for index in divided), rows)
    ]
