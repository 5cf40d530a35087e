"""Check that a graph's rows can be split and padded, and find where its outputs have them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.rows import follow_rows
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.interface.signature import TensorSpec

_WAY_OUT = "Compile without batch_size, or end the model earlier with outputs=."


def with_batch_axes(
    graph: ir.Graph,
    outputs: Sequence[TensorSpec],
    batch: int,
    shapes_for_two_rows: Callable[[], Sequence[Dims] | None],
) -> tuple[TensorSpec, ...]:
    """Splitting and padding are right only if each row of the outputs comes from its own inputs."""
    mixing, followed = follow_rows(graph, batch)
    # At a batch of one, any axis of size 1 could be the batch.
    in_doubt = batch == 1 and any((spec.shape or ()).count(1) > 1 for spec in outputs)
    doubled = shapes_for_two_rows() if in_doubt else None
    values, found = iter(graph.outputs), []
    for index, spec in enumerate(outputs):
        axes = [axis for axis, size in enumerate(spec.shape or ()) if size == batch]
        if not spec.is_empty and (value := next(values)) in followed:
            axes = [followed[value]]
        elif doubled:
            axes = [axis for axis in axes if doubled[index][axis : axis + 1] == (2,)] or axes
        if len(axes) != 1 and 0 not in axes:
            cause = f"its shape {spec.shape} has no one axis that is the batch of {batch}"
            raise CompileError([Problem(spec.name, "output", cause, _WAY_OUT)])
        found.append(replace(spec, batch_axis=axes[0]))
    if mixing:
        cause = (
            "it mixes the rows of a batch or tells them apart by their place, so splitting or "
            "padding one would change the results"
        )
        raise CompileError([problem(mixing, cause, _WAY_OUT)])
    return tuple(found)
