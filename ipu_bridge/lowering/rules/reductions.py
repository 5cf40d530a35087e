"""Reductions, running totals, and the search for extremes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F16, F32, F64, I32, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder, wrap_axis
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.idioms.integers import running
from ipu_bridge.lowering.registry import Context, rule


@rule("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean")
@rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(
    g: Context,
    x: ir.Value,
    axes: ir.Value | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> ir.Value:
    listed = [] if axes is None else g.ints(axes, "axes")
    everything = [] if noop_with_empty_axes else range(rank(x))
    over = sorted({wrap_axis(axis, rank(x)) for axis in listed or everything})
    count = math.prod(dims(x)[axis] for axis in over)
    op_type, element = g.node.op_type, dtype(x)
    kept = [1 if axis in over else size for axis, size in enumerate(dims(x))]
    shape = [size for axis, size in enumerate(kept) if keepdims or axis not in over]
    if count == 0:
        return g.full(shape, _empty_result(op_type, element), element)

    def reduce(kind: str, terms: ir.Value) -> ir.Value:
        return g.reduce(kind, terms, over, bool(keepdims))

    match op_type:
        case "ReduceL1":
            return reduce("ReduceSum", g.op("Abs", x))
        case "ReduceSumSquare":
            return reduce("ReduceSum", g.mul(x, x))
        case "ReduceMean" if element.kind != "f":
            wide = g.cast(x, I32) if element.itemsize < 4 else x
            return g.cast(g.div(reduce("ReduceSum", wide), count), element)
        case "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp":
            # In these operators the inner sum overflows float16 long before the result does.
            with g.full_precision():
                real = g.cast(x, F32 if element in (F16, F32) else F64)
                if op_type == "ReduceL2":
                    result = length(g, reduce("ReduceSum", g.mul(real, real)))
                elif op_type == "ReduceLogSum":
                    result = g.op("Log", reduce("ReduceSum", real))
                else:
                    result = g.reshape(_log_sum_exp(g, real, over), shape)
                return g.cast(result, element)
    return reduce(op_type, x)


def length(g: Context, squares: ir.Value) -> ir.Value:
    """The root of a sum of squares. For a vector of zeros its gradient must be 0, not NaN."""
    if not g.training:
        return g.op("Sqrt", squares)
    is_zero = g.op("Equal", squares, 0)
    return g.where(is_zero, 0, g.op("Sqrt", g.where(is_zero, 1, squares)))


def _log_sum_exp(g: Builder, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    peak = g.reduce("ReduceMax", x, axes, keepdims=True)
    peak = g.where(g.op("IsInf", peak), 0, peak)
    total = g.reduce("ReduceSum", g.op("Exp", g.sub(x, peak)), axes, keepdims=True)
    return g.add(g.op("Log", total), peak)


def _empty_result(op_type: str, element: DType) -> float:
    """The result of reducing no elements."""
    low: float
    high: float
    if element.kind == "f":
        low, high = -math.inf, math.inf
    elif element == BOOL:
        low, high = False, True
    else:
        low, high = np.iinfo(element).min, np.iinfo(element).max
    if op_type in ("ReduceMax", "ReduceLogSum", "ReduceLogSumExp"):
        return low
    return {"ReduceMin": high, "ReduceProd": 1}.get(op_type, 0)


@rule("ArgMax", "ArgMin")
def position(
    g: Context, x: ir.Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> ir.Value:
    axis = wrap_axis(axis, rank(x))
    if dims(x)[axis] == 0:
        raise Refusal(f"axis {axis} of {dims(x)} is empty, so it has no extreme")
    if not select_last_index:
        return g.op(g.node.op_type, x, axis=axis, keepdims=keepdims)
    backwards = g.slice(x, {axis: slice(None, None, -1)})
    return g.sub(dims(x)[axis] - 1, g.op(g.node.op_type, backwards, axis=axis, keepdims=keepdims))


@rule("TopK")
def top_k(
    g: Context, x: ir.Value, k: ir.Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[ir.Value, ...]:
    """Without `sorted` any order will do, so the results are always sorted.

    PopART's TopK gives equal elements in any order, so it serves only where that cannot show,
    or where the source promises no order.
    """
    axis, count = wrap_axis(axis, rank(x)), g.number(k, "k")
    if not 0 <= count <= dims(x)[axis]:
        raise Refusal(f"k = {count} does not fit axis {axis} of {dims(x)}")
    order_shows = g.wants(1) and not marks.ANY_ORDER_OF_TIES.is_on(g.node)
    if not order_shows and not g.training:
        return tuple(g.multi("TopK", x, [count], axis=axis, largest=largest))
    results = g.multi("Sort", x, axis=axis, descending=largest, stable=1)
    return tuple(g.slice(y, {axis: slice(count)}) for y in results)


@rule("CumSum", "CumProd")
def cumulative(
    g: Context, x: ir.Value, axis: ir.Value, *, exclusive: int = 0, reverse: int = 0
) -> ir.Value:
    along = wrap_axis(g.number(axis, "axis"), rank(x))
    if g.node.op_type == "CumSum":
        return g.op("CumSum", x, along, exclusive=exclusive, reverse=reverse)
    return running(g, "Mul", x, along, exclusive=exclusive, reverse=reverse)
