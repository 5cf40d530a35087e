"""Activation functions, softmax and dropout."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.values import rank
from ipu_bridge.frontends.paddle.emitter import Emitter, Number
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.channels import per_channel

_PLAIN = {"relu": "Relu", "sigmoid": "Sigmoid", "softsign": "Softsign"}
_SOFTPLUS_IS_LINEAR = 20  # from here on it equals its operand in float32


@rule(*_PLAIN)
def plain(g: Emitter, x: ir.Value) -> ir.Value:
    return g.op(_PLAIN[g.operation.type], x)


@rule("elu", "celu")
def elu(g: Emitter, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    return g.op(g.operation.type.title(), x, alpha=float(alpha))


@rule("selu")
def selu(g: Emitter, x: ir.Value, *, scale: float, alpha: float) -> ir.Value:
    return g.op("Selu", x, alpha=float(alpha), gamma=float(scale))


@rule("leaky_relu")
def leaky_relu(g: Emitter, x: ir.Value, *, negative_slope: float) -> ir.Value:
    return g.op("LeakyRelu", x, alpha=float(negative_slope))


@rule("rrelu")
def randomized_relu(g: Emitter, x: ir.Value, *, lower: float, upper: float) -> ir.Value:
    return leaky_relu(g, x, negative_slope=(lower + upper) / 2)


@rule("prelu")
def prelu(
    g: Emitter, x: ir.Value, alpha: ir.Value, *, mode: str, data_format: str = "NCHW"
) -> ir.Value:
    shaped = {"all": lambda: g.reshape(alpha, []), "element": lambda: alpha}
    shaped["channel"] = lambda: per_channel(g, alpha, x, data_format)
    return g.op("PRelu", x, shaped[mode]())


@rule("relu6")
def relu6(g: Emitter, x: ir.Value, *, threshold: float = 6.0) -> ir.Value:
    return g.op("Clip", x, 0, threshold)


@rule("hardtanh")
def hardtanh(g: Emitter, x: ir.Value, *, t_min: float, t_max: float) -> ir.Value:
    return g.op("Clip", x, t_min, t_max)


@rule("hardsigmoid")
def hardsigmoid(g: Emitter, x: ir.Value, *, slope: float, offset: float) -> ir.Value:
    return g.op("HardSigmoid", x, alpha=float(slope), beta=float(offset))


@rule("hardswish")
def hardswish(
    g: Emitter, x: ir.Value, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> ir.Value:
    y = g.op("Mul", x, hardsigmoid(g, x, slope=1 / threshold, offset=offset / threshold))
    return y if threshold == scale else g.op("Mul", y, threshold / scale)


@rule("swish", "silu")
def swish(g: Emitter, x: ir.Value, *, beta: float = 1.0) -> ir.Value:
    return g.op("Mul", x, g.op("Sigmoid", x if beta == 1 else g.op("Mul", x, beta)))


@rule("swiglu")
def swiglu(g: Emitter, x: ir.Value, y: ir.Value | None) -> ir.Value:
    if y is None:
        x, y = g.multi("Split", 2, x, axis=-1, num_outputs=2)
    return g.op("Mul", swish(g, x), y)


@rule("gelu")
def gelu(g: Emitter, x: ir.Value, *, approximate: bool = False) -> ir.Value:
    return g.op("Gelu", x, approximate="tanh" if approximate else "none")


@rule("softplus")
def softplus(g: Emitter, x: ir.Value, *, beta: float = 1.0, threshold: float = 20.0) -> ir.Value:
    scaled = x if beta == 1 else g.op("Mul", x, beta)
    y = g.op("Softplus", scaled)
    y = y if beta == 1 else g.op("Div", y, beta)
    if threshold >= _SOFTPLUS_IS_LINEAR:
        return y
    return g.op("Where", g.op("Greater", scaled, threshold), x, y)


@rule("mish")
def mish(g: Emitter, x: ir.Value, *, lambda_: float = 20.0) -> ir.Value:
    return g.op("Mul", x, g.op("Tanh", softplus(g, x, threshold=lambda_)))


@rule("logsigmoid")
def log_sigmoid(g: Emitter, x: ir.Value) -> ir.Value:
    return g.op("Neg", g.op("Softplus", g.op("Neg", x)))


@rule("tanh_shrink")
def tanh_shrink(g: Emitter, x: ir.Value) -> ir.Value:
    return g.op("Sub", x, g.op("Tanh", x))


@rule("softshrink", "hardshrink")
def shrink(g: Emitter, x: ir.Value, *, threshold: float) -> ir.Value:
    bias = threshold if g.operation.type == "softshrink" else 0
    return g.op("Shrink", x, lambd=float(threshold), bias=float(bias))


@rule("thresholded_relu")
def thresholded_relu(g: Emitter, x: ir.Value, *, threshold: float, value: float = 0) -> ir.Value:
    return g.op("Where", g.op("Greater", x, threshold), x, value)


@rule("stanh")
def scaled_tanh(g: Emitter, x: ir.Value, *, scale_a: float, scale_b: float) -> ir.Value:
    return g.op("Mul", g.op("Tanh", g.op("Mul", x, scale_a)), scale_b)


@rule("logit")
def logit(g: Emitter, x: ir.Value, *, eps: float = 0.0) -> ir.Value:
    x = g.op("Clip", x, eps, 1 - eps) if eps else x
    return g.op("Log", g.op("Div", x, g.op("Sub", 1, x)))


@rule("maxout")
def maxout(g: Emitter, x: ir.Value, *, groups: int, axis: int = 1) -> ir.Value:
    axis %= rank(x)
    grouped = g.reshape(x, [*[0] * axis, -1, groups, *g.sizes(x)[axis + 1 :]])
    return g.op("ReduceMax", grouped, [axis + 1], keepdims=0)


@rule("softmax", "log_softmax")
def softmax(g: Emitter, x: ir.Value, *, axis: int = -1) -> ir.Value:
    op_type = "Softmax" if g.operation.type == "softmax" else "LogSoftmax"
    if not rank(x):
        return g.reshape(g.op(op_type, g.reshape(x, [1])), [])
    return g.op(op_type, x, axis=axis)


@rule("dropout")
def dropout(
    g: Emitter,
    x: ir.Value,
    seed_tensor: ir.Value | None,
    rate: Number | None = None,
    *,
    p: float = 0.5,  # an attribute in older releases
    mode: str = "downgrade_in_infer",
    seed: int = 0,
    fix_seed: bool = False,
) -> ir.Value:
    """ONNX's Dropout does nothing until a model is trained."""
    ratio = g.number(p if rate is None else rate, "rate")
    y = g.op("Dropout", x, np.float32(ratio)) if 0 < ratio < 1 else x
    return y if mode == "upscale_in_train" else g.op("Mul", y, 1 - ratio)


legacy(" ".join(_PLAIN))
legacy("elu celu selu rrelu relu6 swish silu gelu softplus logsigmoid tanh_shrink")
legacy("thresholded_relu stanh logit maxout log_softmax")
legacy("softmax", data_format=None)
legacy("leaky_relu", alpha="negative_slope")
legacy("prelu", "X Alpha")
legacy("brelu", to="hardtanh")
legacy("hard_sigmoid", to="hardsigmoid")
legacy("hard_swish", to="hardswish")
legacy("hard_shrink", to="hardshrink")
legacy("softshrink", **{"lambda": "threshold"})
legacy("mish", threshold="lambda")
legacy("dropout", "X Seed @dropout_prob", dropout_implementation="mode")
