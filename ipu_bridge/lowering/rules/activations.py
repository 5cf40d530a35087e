"""Activation functions and dropout."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32
from ipu_bridge.dialect.values import dims, dtype, scalar
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule


@rule("Relu", "Sigmoid", "Softplus", "Softsign")
def plain(g: Context, x: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, x)


@rule("Elu", "ThresholdedRelu")
def with_alpha(g: Context, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    return g.op(g.node.op_type, x, alpha=alpha)


@rule("LeakyRelu")
def leaky_relu(g: Context, x: ir.Value, *, alpha: float = 0.01) -> ir.Value:
    return g.op("LeakyRelu", x, alpha=alpha)


@rule("Selu")
def selu(
    g: Context, x: ir.Value, *, alpha: float = 1.67326319217681, gamma: float = 1.05070102214813
) -> ir.Value:
    return g.op("Selu", x, alpha=alpha, gamma=gamma)


@rule("Celu")
def celu(g: Context, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    if alpha == 1:
        return g.op("Elu", x, alpha=1.0)
    below = g.mul(g.sub(g.op("Exp", g.div(g.op("Min", x, 0), alpha)), 1), alpha)
    return g.add(g.op("Relu", x), below)


@rule("HardSigmoid")
def hard_sigmoid(g: Context, x: ir.Value, *, alpha: float = 0.2, beta: float = 0.5) -> ir.Value:
    return g.op("HardSigmoid", x, alpha=alpha, beta=beta)


@rule("HardSwish")
def hard_swish(g: Context, x: ir.Value) -> ir.Value:
    return g.mul(x, hard_sigmoid(g, x, alpha=1 / 6))


@rule("Gelu")
def gelu(g: Context, x: ir.Value, *, approximate: str = "none") -> ir.Value:
    if approximate not in ("none", "tanh"):
        raise Refusal(f"its approximation {approximate!r} is neither 'none' nor 'tanh'")
    return g.op("Gelu" if approximate == "tanh" else "GeluErf", x)


@rule("Swish")
def swish(g: Context, x: ir.Value, *, alpha: float = 1.0) -> ir.Value:
    return g.op("Swish", x) if alpha == 1 else g.mul(x, g.op("Sigmoid", g.mul(x, alpha)))


@rule("Mish")
def mish(g: Context, x: ir.Value) -> ir.Value:
    return g.mul(x, g.op("Tanh", g.op("Softplus", x)))


@rule("Shrink")
def shrink(g: Context, x: ir.Value, *, bias: float = 0.0, lambd: float = 0.5) -> ir.Value:
    real = x if dtype(x).kind == "f" else g.cast(x, F32)
    above = g.where(g.op("Greater", real, lambd), g.sub(real, bias), 0)
    return g.cast(g.where(g.op("Less", real, -lambd), g.add(real, bias), above), dtype(x))


@rule("PRelu")
def prelu(g: Context, x: ir.Value, slope: ir.Value) -> ir.Value:
    alpha = scalar(slope)
    if alpha is not None and dtype(x).kind == "f":
        return g.op("LeakyRelu", x, alpha=alpha)
    return g.add(g.op("Relu", x), g.mul(g.op("Min", x, 0), slope))


@rule("Dropout")
def dropout(
    g: Context,
    x: ir.Value,
    ratio: ir.Value | float | None = None,
    training_mode: ir.Value | None = None,
    *,
    seed: int = 0,
) -> ir.Value | tuple[ir.Value, ir.Value]:
    never_drops = isinstance(ratio, ir.Value) and scalar(ratio) == 0
    if g.training:
        share = 0.5 if ratio is None else g.number(ratio, "ratio")
        if share and not g.training.evaluating:
            y, mask = g.multi("Dropout", x, ratio=share)
            return y, mask if g.opset >= 10 else g.cast(mask, dtype(x))
        never_drops = True
    may_train = training_mode and not never_drops and g.number(training_mode, "training_mode")
    if may_train and (ratio is None or g.number(ratio, "ratio")):
        raise Unsupported("it is random in training mode", "Export the model in evaluation mode.")
    if not g.wants(1):
        return x
    return x, g.full(dims(x), 1, BOOL if g.opset >= 10 else dtype(x))
