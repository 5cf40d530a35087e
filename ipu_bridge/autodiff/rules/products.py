"""Gradients of matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff import gradient_operators
from ipu_bridge.autodiff.registry import Forward, Gradients, gradient, sum_to
from ipu_bridge.autodiff.rules.movement import spread
from ipu_bridge.base.dtypes import Dims
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, rank

Ints = Sequence[int]
_MOST_TAPS = 49


def swapped(g: Builder, matrices: ir.Value) -> ir.Value:
    return g.move_axis(matrices, -1, -2)


@gradient("MatMul")
def matmul(g: Builder, n: Forward) -> Gradients:
    a, b = n.inputs
    da, db = g.op("MatMul", n.dy, swapped(g, b)), g.op("MatMul", swapped(g, a), n.dy)
    return sum_to(g, da, dims(a)), sum_to(g, db, dims(b))


@gradient("Gemm")
def gemm(g: Builder, n: Forward, *, transB: int = 0) -> Gradients:
    x, weight, *bias = n.inputs
    left, right = (n.dy, x) if transB else (x, n.dy)
    return [
        g.op("Gemm", n.dy, weight, transB=1 - transB),
        g.op("Gemm", swapped(g, left), right),
        *(sum_to(g, n.dy, dims(value)) for value in bias),
    ]


def to_image(
    g: Builder, dy: ir.Value, weight: ir.Value, field: Dims, strides: Ints, pads: Ints, group: int
) -> ir.Value:
    """The transpose of the undilated convolution that took an image of size `field` to `dy`."""
    kernel = dims(weight)[2:]
    padded = np.add(field, np.reshape(pads, (2, -1)).sum(axis=0))
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads, "group": group}
    return g.op("ConvTranspose", dy, weight, output_padding=(padded - kernel) % strides, **window)


def _to_weights(
    g: Builder,
    x: ir.Value,
    dy: ir.Value,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    group: int,
) -> ir.Value:
    """The weights' gradient: the image convolved with `dy`, with batch and channels swapped."""
    batch, channels, *field = dims(x)
    filters = dims(dy)[1]
    # A convolution with so large a kernel as `dy` is slow, and so few taps are quick one by one.
    if group == 1 and 1 < math.prod(kernel) <= _MOST_TAPS and math.prod(dims(dy)[2:]) >= filters:
        window = {"dy_shape": dims(dy), "strides": strides, "pads": pads, "dilations": dilations}
        shape = (filters, channels, *kernel)
        return gradient_operators.emit(g, "ConvWeightGradient", [x, dy], shape, **window)
    grouped = g.reshape(x, [batch, group, channels // group, *field])
    images = g.transpose(grouped, [2, 1, 0, *range(3, rank(grouped))])
    sums = g.op(
        "Conv",
        g.reshape(images, [channels // group, group * batch, *field]),
        g.move_axis(dy, 0, 1),
        kernel_shape=dims(dy)[2:],
        strides=dilations,
        dilations=strides,
        pads=pads,
        group=group,
    )
    return g.move_axis(g.slice(sums, dict(enumerate(map(slice, kernel), 2))), 0, 1)


def _to_bias(g: Builder, dy: ir.Value) -> ir.Value:
    planes = g.reduce("ReduceSum", g.reshape(dy, [*dims(dy)[:2], -1]), [2])
    return g.reduce("ReduceSum", planes, [0])


@gradient("Conv")
def conv(
    g: Builder,
    n: Forward,
    *,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    group: int,
) -> Gradients:
    weight = n.inputs[1]
    extents = [(size - 1) * gap + 1 for size, gap in zip(kernel_shape, dilations, strict=True)]
    dense = spread(g, weight, [1, 1, *dilations], [*dims(weight)[:2], *extents])
    return (
        to_image(g, n.dy, dense, dims(n.x)[2:], strides, pads, group),
        _to_weights(g, n.x, n.dy, kernel_shape, strides, pads, dilations, group),
        _to_bias(g, n.dy),
    )


@gradient("ConvTranspose")
def conv_transpose(
    g: Builder,
    n: Forward,
    *,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints,
    output_padding: Ints,
    group: int,
) -> Gradients:
    ones = [1] * len(strides)
    window = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "dilations": ones}
    dx = g.op("Conv", n.dy, n.inputs[1], group=group, **window)
    return (
        g.slice(dx, dict(enumerate(map(slice, dims(n.x))))),
        _to_weights(g, n.dy, n.x, kernel_shape, strides, pads, ones, group),
        _to_bias(g, n.dy),
    )
