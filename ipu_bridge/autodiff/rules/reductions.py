"""Gradients of reductions, pools and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff import gradient_operators
from ipu_bridge.autodiff.registry import Forward, Gradients, gradient
from ipu_bridge.autodiff.rules.movement import scatter_sum
from ipu_bridge.autodiff.rules.products import to_image
from ipu_bridge.base.dtypes import F32, I32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims


def _with_axes(g: Builder, n: Forward, value: ir.Value, axes: Sequence[int] | None) -> ir.Value:
    """A result with its reduced axes back at size 1. Global pools have no `axes`, and keep them."""
    shape = [1 if axis in (axes or ()) else size for axis, size in enumerate(dims(n.x))]
    return g.reshape(value, shape) if axes else value


@gradient("ReduceSum")
def total(g: Builder, n: Forward, *, axes: Sequence[int], keepdims: int) -> Gradients:
    return g.expand(_with_axes(g, n, n.dy, axes), dims(n.x))


@gradient("ReduceMean", "GlobalAveragePool")
def mean(
    g: Builder, n: Forward, *, axes: Sequence[int] | None = None, keepdims: int = 1
) -> Gradients:
    share = math.prod(dims(n.y)) / math.prod(dims(n.x))
    return g.expand(g.mul(_with_axes(g, n, n.dy, axes), share), dims(n.x))


@gradient("ReduceMax", "ReduceMin", "GlobalMaxPool")
def extreme(
    g: Builder, n: Forward, *, axes: Sequence[int] | None = None, keepdims: int = 1
) -> Gradients:
    """On a tie, every extreme element gets the whole gradient, as in PopART."""
    wins = g.cast(g.op("Equal", n.x, _with_axes(g, n, n.y, axes)), F32)
    return g.mul(wins, _with_axes(g, n, n.dy, axes))


@gradient("ReduceProd")
def product(g: Builder, n: Forward, *, axes: Sequence[int], keepdims: int) -> Gradients:
    """An element's slope is the product of the other elements. Zeros are never divided by."""
    is_zero = g.cast(g.op("Equal", n.x, 0), F32)
    safe = g.add(n.x, is_zero)
    others = g.div(g.reduce("ReduceProd", safe, axes, keepdims=True), safe)
    no_other_zero = g.op("Equal", g.reduce("ReduceSum", is_zero, axes, keepdims=True), is_zero)
    return g.mul(g.where(no_other_zero, others, 0), _with_axes(g, n, n.dy, axes))


@gradient("CumSum")
def running_sum(g: Builder, n: Forward, *, exclusive: int = 0, reverse: int = 0) -> Gradients:
    return g.op("CumSum", n.dy, n.inputs[1], exclusive=exclusive, reverse=1 - reverse)


@gradient("TopK", "Sort")
def top_k(g: Builder, n: Forward, *, axis: int, **order: int) -> Gradients:
    return scatter_sum(g, n.dy, g.cast(n.outputs[1], I32), dims(n.x), axis)


@gradient("Softmax")
def softmax(g: Builder, n: Forward, *, axis: int) -> Gradients:
    return g.mul(n.y, g.sub(n.dy, g.reduce("ReduceSum", g.mul(n.dy, n.y), [axis], keepdims=True)))


@gradient("LogSoftmax")
def log_softmax(g: Builder, n: Forward, *, axis: int) -> Gradients:
    return g.sub(n.dy, g.mul(g.op("Exp", n.y), g.reduce("ReduceSum", n.dy, [axis], keepdims=True)))


@gradient("MaxPool")
def max_pool(g: Builder, n: Forward, **window: Any) -> Gradients:
    return gradient_operators.emit(g, "MaxPoolGradient", [n.x, n.dy], dims(n.x), **window)


@gradient("AveragePool")
def average_pool(
    g: Builder,
    n: Forward,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
) -> Gradients:
    counts = []  # of the real elements in each window, by axis
    for axis, size in enumerate(dims(n.x)[2:]):
        starts = np.arange(dims(n.y)[2 + axis]) * strides[axis] - pads[axis]
        counts.append(np.minimum(starts + kernel_shape[axis], size) - np.maximum(starts, 0))
    shares = g.div(n.dy, functools.reduce(np.multiply.outer, counts).astype(F32))
    planes = g.reshape(shares, [-1, 1, *dims(n.y)[2:]])
    ones = g.const(np.ones((1, 1, *kernel_shape), F32))
    return g.reshape(to_image(g, planes, ones, dims(n.x)[2:], strides, pads, 1), dims(n.x))
