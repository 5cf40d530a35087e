"""Normalisations written with PopART's GroupNormalization, for rules and fusions alike."""

from __future__ import annotations

import math

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.shapes import broadcast
from ipu_bridge.dialect.values import dims, dtype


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


def as_features(g: Builder, parameter: ir.Value, features: Dims) -> ir.Value:
    """A per-feature parameter as the vector that GroupNormalization takes."""
    size = math.prod(features)
    if math.prod(dims(parameter)) != size:
        parameter = g.expand(parameter, features)
    return g.reshape(parameter, [size])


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
    features = dims(x)[axis:]
    scale = as_features(g, g.const(1, dtype(x)) if scale is None else scale, features)
    bias = as_features(g, g.const(0, dtype(x)) if bias is None else bias, features)
    matrix = g.reshape(x, [math.prod(dims(x)[:axis]), math.prod(features)])
    return g.reshape(standardize_groups(g, matrix, scale, bias, 1, epsilon), dims(x))
