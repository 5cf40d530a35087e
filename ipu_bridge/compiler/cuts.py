"""Find the axes of the outputs that follow a bucketed dimension, and so are cut back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.compiler.size_rules import find_rules
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.buckets import Cut
from ipu_bridge.interface.signature import Shapes

_WAY_OUT = "End the model before it with outputs=, or compile without buckets."


def find_cuts(
    batching: Batching,
    names: Sequence[str],
    known: Mapping[Shapes, Sequence[Dims]],
    probe: Callable[[Shapes], Sequence[Dims] | None],
) -> tuple[Cut, ...]:
    """`known` has the shapes of the outputs `names` at each bucket. `probe` finds others."""
    largest = batching.largest_bucket(next(iter(known)))
    ranks = list(map(len, known[largest]))
    axes = [(output, axis) for output, rank in enumerate(ranks) for axis in range(rank)]
    for shapes in known.values():
        for name, rank, shape in zip(names, ranks, shapes, strict=True):
            if len(shape) != rank:
                raise _refusal(name, "its rank differs from one bucket to another")

    def sizes_at(index: int, size: int) -> list[int] | None:
        sizes = batching.sizes_in(largest)
        sizes[index] = size
        inputs = batching.with_sizes(largest, sizes)
        shapes = known[inputs] if inputs in known else probe(inputs)
        if shapes is None or list(map(len, shapes)) != ranks:
            return None
        return [shapes[output][axis] for output, axis in axes]

    cuts: dict[int, Cut] = {}
    for index, dimension in enumerate(batching.dimensions):
        at_buckets = {size: sizes_at(index, size) or [] for size in dimension.sizes}
        for place, rule in find_rules(at_buckets, functools.partial(sizes_at, index)).items():
            output, axis = axes[place]
            if place in cuts:
                other = batching.dimensions[cuts[place].dimension]
                cause = f"its axis {axis} follows both {other} and {dimension}"
                raise _refusal(names[output], cause)
            if rule is None:
                cause = f"its axis {axis} follows {dimension}, but by no stride or scale"
                raise _refusal(names[output], cause)
            cuts[place] = Cut(output, axis, index, rule)
    return tuple(cuts.values())


def _refusal(name: str, cause: str) -> CompileError:
    cause += ", so what comes from the padding cannot be cut off"
    return CompileError([Problem(name, "output", cause, _WAY_OUT)])
