"""Sorting, order statistics and searching."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, I64
from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.arithmetic import as_result


@rule("topk")
def top_k(
    g: Emitter, x: ir.Value, k: Ints, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[ir.Value, ...]:
    return tuple(g.multi("TopK", 2, x, g.vector(k), axis=axis, largest=int(largest)))


@rule("argsort")
def sort(
    g: Emitter, x: ir.Value, *, axis: int = -1, descending: bool = False, stable: bool = False
) -> tuple[ir.Value, ...]:
    return top_k(g, x, g.size(x, axis), axis=axis, largest=descending)


@rule("kthvalue")
def kth_value(g: Emitter, x: ir.Value, *, k: int, axis: int, keepdim: bool) -> tuple[ir.Value, ...]:
    last = g.const([k - 1] if keepdim else k - 1, I64)
    smallest = top_k(g, x, k, axis=axis, largest=False)
    return tuple(g.op("Gather", part, last, axis=axis) for part in smallest)


legacy("top_k_v2 top_k", "X K|@k", "Out Indices", to="topk")
legacy("argsort kthvalue", "X", "Out Indices")


@rule("median")
def median(g: Emitter, x: ir.Value, *, axis: Sequence[int], keepdim: bool, mode: str) -> ir.Value:
    """Its position is not given: among equal elements that depends on Paddle's unstable sort."""
    axes = [a % rank(x) for a in axis if rank(x)] or list(range(rank(x)))
    kept = [a for a in range(rank(x)) if a not in axes]
    rows = g.reshape(g.transpose(as_result(g, x), kept + axes), [0] * len(kept) + [-1])
    count = g.size(rows, -1)
    ordered, _ = top_k(g, rows, count, largest=False)
    y = g.op("Gather", ordered, g.op("Div", g.op("Sub", count, 1), 2), axis=-1)
    if mode == "avg":
        upper = g.op("Gather", ordered, g.op("Div", count, 2), axis=-1)
        y = g.op("Add", g.op("Mul", y, 0.5), g.op("Mul", upper, 0.5))
    if values.dtype(rows).kind not in "iu":
        nans = g.op("ReduceSum", g.cast(g.op("IsNaN", rows), I32), [-1])
        y = g.op("Where", g.op("Greater", nans, 0), math.nan, y)
    return g.unsqueeze(g.op("Squeeze", y, [-1]), sorted(axes) if keepdim else [])


@rule("searchsorted")
def search(g: Emitter, edges: ir.Value, x: ir.Value, *, out_int32: bool, right: bool) -> ir.Value:
    """It counts the edges that a value has passed. In Paddle NaN and both infinities pass all."""
    if values.dtype(x).kind not in "iu":
        x = g.op("Where", g.op("IsInf", x), math.nan, x)
    shared = np.result_type(values.dtype(edges), values.dtype(x))
    row = g.unsqueeze(g.cast(edges, shared), [-2] if rank(edges) > 1 else [])
    ahead = g.op("Less" if right else "LessOrEqual", g.unsqueeze(g.cast(x, shared), [-1]), row)
    passed = g.cast(g.op("Not", ahead), I32 if out_int32 else I64)
    return g.op("ReduceSum", passed, [-1], keepdims=0)


legacy("searchsorted", "SortedSequence Values")
