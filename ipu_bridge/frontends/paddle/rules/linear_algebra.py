"""The inverse of a matrix."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.values import dtype
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.full_precision import full_precision
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.counted_loop import counted_loop


@rule("inverse")
@full_precision
def inverse(g: Emitter, x: ir.Value) -> ir.Value:
    """Gauss-Jordan elimination with partial pivoting. A singular matrix gives inf or NaN."""
    size = g.size(x, -1)
    rows = g.unsqueeze(g.range(size), [1])
    identity = g.cast(g.op("Equal", rows, g.range(size)), dtype(x))
    augmented = g.op("Concat", x, g.op("Expand", identity, g.op("Shape", x)), axis=-1)

    def eliminate(step: ir.Value, matrix: ir.Value) -> list[ir.Value]:
        place = g.reshape(step, [1])
        column = g.op("Abs", g.op("Gather", matrix, place, axis=-1))
        candidates = g.op("Where", g.op("Less", rows, step), -1, column)
        is_pivot = g.op("Equal", rows, g.op("ArgMax", candidates, axis=-2))
        pivot_row = g.op("ReduceSum", g.op("Where", is_pivot, matrix, 0), [-2])
        pivot_row = g.op("Div", pivot_row, g.op("Gather", pivot_row, place, axis=-1))
        swapped = g.op("Where", is_pivot, g.op("Gather", matrix, place, axis=-2), matrix)
        factors = g.op("Gather", swapped, place, axis=-1)
        cleared = g.op("Sub", swapped, g.op("Mul", factors, pivot_row))
        return [g.op("Where", g.op("Equal", rows, step), pivot_row, cleared)]

    (reduced,) = counted_loop(g, size, eliminate, augmented)
    return g.op("Slice", reduced, size, [2**62], [-1])


legacy("inverse", "Input", "Output")
