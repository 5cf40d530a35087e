"""Normalisation layers."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect import marks, values
from ipu_bridge.dialect.values import rank
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.channels import channels_first, per_channel


def _or_filled(g: Emitter, given: ir.Value | None, x: ir.Value, fill: float) -> ir.Value:
    """A value for each channel, in the dtype of `x`: half models keep theirs in float32."""
    if given is None:
        return g.op("Expand", g.const(fill, values.dtype(x)), g.size(x, 1))
    return g.cast(given, values.dtype(x))


def _affine(g: Emitter, y: ir.Value, scale: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    for op_type, parameter in (("Mul", scale), ("Add", bias)):
        y = y if parameter is None else g.op(op_type, y, g.cast(parameter, values.dtype(y)))
    return y


@rule("batch_norm", "sync_batch_norm")
@channels_first
def batch_norm(
    g: Emitter,
    x: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    scale: ir.Value | None,
    bias: ir.Value | None,
    *,
    epsilon: float,
    momentum: float = 0.9,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> ir.Value:
    parameters = (scale or _or_filled(g, None, x, 1), bias or _or_filled(g, None, x, 0))
    attrs = {"epsilon": float(epsilon), "momentum": float(momentum)}
    if trainable_statistics and not use_global_stats:  # the batch's own, even at inference
        operands = (x, *parameters, mean, variance)
        return g.multi("BatchNormalization", 3, *operands, **attrs, training_mode=1)[0]
    y = g.op("BatchNormalization", x, *parameters, mean, variance, **attrs)
    marks.GLOBAL_STATISTICS.set(g.nodes[-1], use_global_stats)
    return y


@rule("instance_norm")
def instance_norm(
    g: Emitter, x: ir.Value, scale: ir.Value | None, bias: ir.Value | None, *, epsilon: float
) -> ir.Value:
    parameters = _or_filled(g, scale, x, 1), _or_filled(g, bias, x, 0)
    y = g.op(
        "InstanceNormalization",
        x if rank(x) > 2 else g.unsqueeze(x, [2]),
        *parameters,
        epsilon=float(epsilon),
    )
    return y if rank(x) > 2 else g.reshape(y, g.sizes(x))


@rule("group_norm")
@channels_first
def group_norm(
    g: Emitter,
    x: ir.Value,
    scale: ir.Value | None,
    bias: ir.Value | None,
    *,
    epsilon: float,
    groups: int,
) -> ir.Value:
    """ONNX's own GroupNormalization is deprecated at this opset."""
    grouped = g.reshape(x, [0, groups, -1])
    plain = (g.op("Expand", g.const(fill, values.dtype(x)), [groups]) for fill in (1, 0))
    y = g.op("InstanceNormalization", grouped, *plain, epsilon=float(epsilon))
    parameters = (p and per_channel(g, p, x) for p in (scale, bias))
    return _affine(g, g.reshape(y, g.sizes(x)), *parameters)


@rule("layer_norm")
def layer_norm(
    g: Emitter,
    x: ir.Value,
    scale: ir.Value | None,
    bias: ir.Value | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> ir.Value:
    features, element = g.sizes(x)[begin_norm_axis:], values.dtype(x)
    if len(features) > 1:  # Paddle's parameters are flat
        scale, bias = (p and g.reshape(p, features) for p in (scale, bias))
    scale = g.cast(scale or g.op("Expand", g.const(1, element), g.vector(features)), element)
    bias = bias and g.cast(bias, element)
    return g.op("LayerNormalization", x, scale, bias, axis=begin_norm_axis, epsilon=float(epsilon))


@rule("norm")
def l2_normalize(g: Emitter, x: ir.Value, *, axis: int, epsilon: float) -> ir.Value:
    squares = g.op("ReduceSumSquare", x, [axis])
    return g.op("Div", x, g.op("Sqrt", g.op("Add", squares, epsilon)))


@rule("lrn")
@channels_first
def local_response_norm(
    g: Emitter, x: ir.Value, *, n: int, k: float, alpha: float, beta: float
) -> ir.Value:
    return g.op("LRN", x, size=n, bias=float(k), alpha=float(alpha * n), beta=float(beta))


@rule("affine_channel")
def affine_channel(
    g: Emitter, x: ir.Value, scale: ir.Value, bias: ir.Value, *, data_layout: str = "AnyLayout"
) -> ir.Value:
    """Unlike other operators, this one reads AnyLayout as channels last."""
    layout = "NCHW" if data_layout == "NCHW" else "NHWC"
    return _affine(g, x, *(per_channel(g, p, x, layout) for p in (scale, bias)))


@rule("spectral_norm")
def spectral_norm(
    g: Emitter,
    weight: ir.Value,
    u: ir.Value,
    v: ir.Value,
    *,
    dim: int,
    power_iters: int,
    eps: float,
) -> ir.Value:
    def unit(vector: ir.Value) -> ir.Value:
        return g.op("Div", vector, g.op("Add", g.op("ReduceL2", vector), eps))

    order = [dim, *(axis for axis in range(rank(weight)) if axis != dim)]
    matrix = g.reshape(g.transpose(weight, order), [0, -1])
    for _ in range(power_iters):
        v = unit(g.op("MatMul", u, matrix))
        u = unit(g.op("MatMul", matrix, v))
    return g.op("Div", weight, g.op("MatMul", u, g.op("MatMul", matrix, v)))


legacy("batch_norm sync_batch_norm", "X Mean Variance Scale Bias", "Y", data_layout="data_format")
legacy("instance_norm layer_norm", "X Scale Bias", "Y", momentum=None, data_format=None)
legacy("group_norm", "X Scale Bias", "Y", data_layout="data_format")
legacy("norm lrn")
legacy("affine_channel", "X Scale Bias")
legacy("spectral_norm", "Weight U V")
