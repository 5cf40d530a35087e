"""Gradients of operators that only move values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff import gradient_operators
from ipu_bridge.autodiff.registry import Forward, Gradients, gradient, sum_to
from ipu_bridge.base.dtypes import F32, I32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal


def _numbers(value: ir.Value) -> list[Any]:
    return np.ravel(constant(value)).tolist()  # type: ignore[arg-type]


def spread(g: Builder, x: ir.Value, strides: Sequence[int], shape: Sequence[int]) -> ir.Value:
    """Put stride - 1 zeros after each element along every axis, and cut the result to `shape`."""
    if max(strides) == 1:
        return x
    pairs = g.reshape(x, [n for size in dims(x) for n in (size, 1)])
    after = [n for stride in strides for n in (0, stride - 1)]
    padded = g.op("Pad", pairs, [0] * len(after) + after)
    joined = g.reshape(padded, np.multiply(dims(x), strides).tolist())
    return g.slice(joined, dict(enumerate(map(slice, shape))))


def scatter_sum(
    g: Builder, updates: ir.Value, indices: ir.Value, shape: Sequence[int], axis: int
) -> ir.Value:
    zeros = g.full(shape, 0, dtype(updates))
    return g.op(
        "ScatterReduce", updates, indices, zeros, axis=axis, axis_size=shape[axis], reduction="sum"
    )


def _gather_elements(g: Builder, x: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    positions = np.arange(math.prod(dims(x)), dtype=I32).reshape(dims(x)).take([0], axis)
    flat = g.add(g.mul(indices, math.prod(dims(x)[axis + 1 :])), positions)
    return g.gather(g.reshape(x, [-1]), flat, 0)


@gradient("Reshape", fused=False)
def reshape(g: Builder, n: Forward) -> Gradients:
    return g.reshape(n.dy, dims(n.x))


@gradient("Transpose", fused=False)
def transpose(g: Builder, n: Forward, *, perm: Sequence[int]) -> Gradients:
    return g.transpose(n.dy, np.argsort(perm).tolist())


@gradient("Reverse", fused=False)
def reverse(g: Builder, n: Forward, **attrs: Any) -> Gradients:
    return g.op("Reverse", n.dy, **attrs)


@gradient("Expand", fused=False)
def expand(g: Builder, n: Forward) -> Gradients:
    return sum_to(g, n.dy, dims(n.x))


@gradient("Tile", fused=False)
def tile(g: Builder, n: Forward) -> Gradients:
    pairs = [size for pair in zip(_numbers(n.inputs[1]), dims(n.x), strict=True) for size in pair]
    return g.reduce("ReduceSum", g.reshape(n.dy, pairs), range(0, len(pairs), 2))


@gradient("Concat", fused=False)
def concat(g: Builder, n: Forward, *, axis: int) -> Gradients:
    return g.split(n.dy, [dims(part)[axis] for part in n.inputs], axis)


@gradient("Split", fused=False)
def split(g: Builder, n: Forward, *, axis: int, split: Sequence[int]) -> Gradients:
    parts = zip(n.gradients, n.outputs, strict=True)
    return g.concat([dy or g.full(dims(y), 0, dtype(y)) for dy, y in parts], axis)


@gradient("Slice", fused=False)
def slice_(g: Builder, n: Forward) -> Gradients:
    pads = [0] * 2 * rank(n.x)
    for start, end, axis in zip(*map(_numbers, n.inputs[1:]), strict=True):
        pads[axis], pads[axis + rank(n.x)] = start, dims(n.x)[axis] - end
    return g.op("Pad", n.dy, pads)


@gradient("Subsample", fused=False)
def subsample(g: Builder, n: Forward, *, strides: Sequence[int]) -> Gradients:
    return spread(g, n.dy, strides, dims(n.x))


@gradient("Pad", fused=False)
def pad(g: Builder, n: Forward, *, mode: str = "constant") -> Gradients:
    if mode != "constant":
        raise Refusal(f"PopART has no gradient for padding in mode {mode!r}")
    spans = zip(_numbers(n.inputs[1]), dims(n.x), strict=False)
    return g.slice(
        n.dy, {axis: slice(start, start + size) for axis, (start, size) in enumerate(spans)}
    )


@gradient("Resize", fused=False)
def resize(g: Builder, n: Forward, *, mode: str = "nearest", **_: str) -> Gradients:
    scales = _numbers(n.inputs[2])
    if mode != "nearest" or any(scale % 1 for scale in scales):
        raise Refusal("PopART differentiates only nearest resizing by whole numbers")
    pairs = [int(size) for pair in zip(dims(n.x), scales, strict=True) for size in pair]
    return g.reduce("ReduceSum", g.reshape(n.dy, pairs), range(1, len(pairs), 2))


@gradient("Gather")
def gather(g: Builder, n: Forward, *, axis: int) -> Gradients:
    shape, indices = dims(n.x), n.inputs[1]
    count, rest = math.prod(dims(indices)), (*shape[:axis], *shape[axis + 1 :])
    rows = g.move_axis(g.reshape(n.dy, [*shape[:axis], count, *shape[axis + 1 :]]), axis, 0)
    table = (shape[axis], math.prod(rest))
    summed = gradient_operators.emit(g, "SumRows", [indices, g.reshape(rows, [count, -1])], table)
    return g.move_axis(g.reshape(summed, [shape[axis], *rest]), 0, axis)


@gradient("ScatterElements")
def scatter(g: Builder, n: Forward, *, axis: int) -> Gradients:
    _, indices, updates = n.inputs
    dx = g.op("ScatterElements", n.dy, indices, g.full(dims(updates), 0, F32), axis=axis)
    return dx, None, _gather_elements(g, n.dy, indices, axis)


@gradient("ScatterReduce")
def scatter_reduce(
    g: Builder, n: Forward, *, axis: int, axis_size: int, reduction: str
) -> Gradients:
    updates, indices, x = n.inputs
    if reduction == "sum":
        return _gather_elements(g, n.dy, indices, axis), None, n.dy
    if reduction == "mul":
        raise Refusal("a scatter that multiplies has no gradient here")
    chosen = g.op("Equal", updates, _gather_elements(g, n.y, indices, axis))
    reached = _gather_elements(g, n.dy, indices, axis)
    return g.where(chosen, reached, 0), None, g.where(g.op("Equal", x, n.y), n.dy, 0)
