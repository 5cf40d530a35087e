"""Normalisations written with PopART's GroupNormalization, for rules and fusions alike."""

from __future__ import annotations

import math

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.shapes import broadcast
from ipu_bridge.dialect.values import dims, dtype, rank


def standardize_groups(
    g: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value, groups: int, epsilon: float
) -> ir.Value:
    if 0 in dims(x):
        return x
    return g.op("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=epsilon)


def is_per_feature(parameter: ir.Value, x: ir.Value, axis: int) -> bool:
    """Whether a parameter is the same for every index before `axis`, and no larger than `x`."""
    row = (1,) * axis + dims(x)[axis:]
    return broadcast(dims(parameter), row) == row


def layer_norm(
    g: Builder,
    x: ir.Value,
    axis: int,
    epsilon: float,
    scale: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    """Standardise over the axes from `axis` on. The parameters broadcast against the result."""
    if scale is not None and not is_per_feature(scale, x, axis):
        scaled = g.mul(layer_norm(g, x, axis, epsilon), scale)
        return scaled if bias is None else g.add(scaled, bias)
    if bias is not None and not is_per_feature(bias, x, axis):
        return g.add(layer_norm(g, x, axis, epsilon, scale), bias)
    rows, features = math.prod(dims(x)[:axis]), dims(x)[axis:]

    def flat(parameter: ir.Value | None, neutral: float) -> ir.Value:
        value = g.const(neutral, dtype(x)) if parameter is None else parameter
        shape = features if rank(value) <= len(features) else (1,) * axis + features
        return g.reshape(g.expand(value, shape), [math.prod(features)])

    matrix = g.reshape(x, [rows, math.prod(features)])
    y = standardize_groups(g, matrix, flat(scale, 1), flat(bias, 0), 1, epsilon)
    return g.reshape(y, dims(x))
