"""Gradients of normalisations."""

from __future__ import annotations

import math

import onnx_ir as ir

from ipu_bridge.autodiff.registry import Forward, Gradients, gradient
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims


def _sum_per_channel(g: Builder, planes: ir.Value) -> ir.Value:
    """Sum [batch, channels, field] per channel. ONNX Runtime is far faster one axis at a time."""
    batch, channels, field = dims(planes)
    rows = g.reduce("ReduceSum", planes, [2]) if field > 1 else g.reshape(planes, [batch, channels])
    return g.reduce("ReduceSum", rows, [0])


def _planes(g: Builder, x: ir.Value) -> ir.Value:
    return g.reshape(x, [*dims(x)[:2], -1])


@gradient("BatchNormalization")
def batch_norm(g: Builder, n: Forward, *, epsilon: float, momentum: float) -> Gradients:
    def column(vector: ir.Value) -> ir.Value:
        return g.reshape(vector, [-1, 1])

    x, dy = _planes(g, n.x), _planes(g, n.dy)
    (mean, inverse), count = n.outputs[3:], math.prod(dims(x)) // dims(x)[1]
    centred = g.sub(x, column(mean))
    d_bias = _sum_per_channel(g, dy)
    d_scale = g.mul(_sum_per_channel(g, g.mul(dy, centred)), inverse)
    tilt = g.mul(centred, column(g.mul(g.mul(d_scale, inverse), 1 / count)))
    residue = g.sub(g.sub(dy, column(g.mul(d_bias, 1 / count))), tilt)
    dx = g.mul(residue, column(g.mul(n.inputs[1], inverse)))
    return g.reshape(dx, dims(n.x)), d_scale, d_bias


@gradient("GroupNormalization")
def group_norm(g: Builder, n: Forward, *, num_groups: int, epsilon: float) -> Gradients:
    def rows(x: ir.Value) -> ir.Value:
        return g.reshape(x, [dims(n.x)[0] * num_groups, -1])

    def mean(x: ir.Value) -> ir.Value:
        return g.reduce("ReduceMean", x, [1], keepdims=True)

    centred = g.sub(rows(n.x), mean(rows(n.x)))
    inverse = g.div(1, g.op("Sqrt", g.add(mean(g.mul(centred, centred)), epsilon)))
    if math.prod(dims(n.x)[2:]) > 1:
        return _group_norm_of_planes(g, n, centred, inverse)
    normal = g.mul(centred, inverse)
    scaled = rows(g.mul(n.dy, g.reshape(n.inputs[1], [-1] + [1] * (len(dims(n.x)) - 2))))
    residue = g.sub(g.sub(scaled, mean(scaled)), g.mul(normal, mean(g.mul(scaled, normal))))
    return (
        g.reshape(g.mul(residue, inverse), dims(n.x)),
        _sum_per_channel(g, _planes(g, g.mul(n.dy, g.reshape(normal, dims(n.x))))),
        _sum_per_channel(g, _planes(g, n.dy)),
    )


def _group_norm_of_planes(
    g: Builder, n: Forward, centred: ir.Value, inverse: ir.Value
) -> Gradients:
    """Two sums over each plane give all that is needed, with few passes over the images."""
    (batch, channels), (rows, size) = dims(n.x)[:2], dims(centred)
    grouped = [batch, rows // batch, channels * batch // rows, -1]
    dy, centred = g.reshape(n.dy, grouped), g.reshape(centred, grouped)
    scale, inverse = g.reshape(n.inputs[1], grouped[1:]), g.reshape(inverse, [*grouped[:2], 1, 1])
    factor = g.mul(scale, inverse)

    def total(x: ir.Value, axis: int) -> ir.Value:
        return g.reduce("ReduceSum", x, [axis], keepdims=True)

    d_bias, d_scale = total(dy, 3), g.mul(total(g.mul(dy, centred), 3), inverse)
    shift, tilt = (g.mul(total(g.mul(sums, factor), 2), 1 / size) for sums in (d_bias, d_scale))
    dx = g.sub(g.sub(g.mul(dy, factor), shift), g.mul(centred, g.mul(tilt, inverse)))
    return g.reshape(dx, dims(n.x)), *(g.reshape(total(d, 0), [-1]) for d in (d_scale, d_bias))
