"""Losses, which recommendation models keep in their inference programs."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.values import dtype
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule


@rule("cross_entropy_with_softmax")
def cross_entropy(
    g: Emitter,
    logits: ir.Value,
    label: ir.Value,
    *,
    soft_label: bool,
    ignore_index: int,
    axis: int,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
) -> tuple[ir.Value, ir.Value]:
    logs = g.op("LogSoftmax", logits, axis=axis) if use_softmax else g.op("Log", logits)
    if soft_label:
        picked = g.op("ReduceSum", g.op("Mul", logs, label), [axis])
    else:
        ignored = g.op("Equal", label, ignore_index)
        picked = g.op("GatherElements", logs, g.op("Where", ignored, 0, label), axis=axis)
        picked = g.op("Where", ignored, 0, picked)
    return g.op("Exp", logs), g.op("Neg", picked)


legacy("softmax_with_cross_entropy", "Logits Label", "Softmax Loss", "cross_entropy_with_softmax")


@rule("log_loss", "bce_loss")
def binary_cross_entropy(
    g: Emitter, p: ir.Value, label: ir.Value, *, epsilon: float = 0
) -> ir.Value:
    def term(chance: ir.Value, share: ir.Value) -> ir.Value:
        # Clamping the logarithm of 0 afterwards would make its gradient NaN.
        is_zero = g.op("Equal", chance := g.op("Add", chance, epsilon), 0)
        logarithm = g.op("Max", g.op("Log", g.op("Where", is_zero, 1, chance)), -100)
        return g.op("Mul", share, g.op("Where", is_zero, -100, logarithm))

    return g.op("Neg", g.op("Add", term(p, label), term(g.op("Sub", 1, p), g.op("Sub", 1, label))))


legacy("log_loss", "Predicted Labels", "Loss")
legacy("bce_loss", "X Label")


@rule("huber_loss")
def huber(g: Emitter, x: ir.Value, label: ir.Value, *, delta: float) -> ir.Value:
    error = g.op("Abs", g.op("Sub", label, x))
    near = g.op("Min", error, delta)
    return g.op("Mul", near, g.op("Sub", error, g.op("Mul", near, 0.5)))


legacy("huber_loss", "X Y")


@rule("sigmoid_cross_entropy_with_logits", "sigmoid_cross_entropy_with_logits_v1")
def logistic(
    g: Emitter,
    x: ir.Value,
    label: ir.Value,
    pos_weight: ir.Value | None,
    *,
    normalize: bool,
    ignore_index: int,
) -> ir.Value:
    missed = g.op("Softplus", g.op("Neg", x))
    loss = g.op(
        "Add", g.op("Mul", label, missed), g.op("Mul", g.op("Sub", 1, label), g.op("Softplus", x))
    )
    if pos_weight is not None:  # the label is already mixed into it
        if g.operation.type.endswith("_v1"):  # Paddle 2 weights a different term
            missed = g.op("Softplus", g.op("Neg", g.op("Abs", x)))
        loss = g.op("Add", loss, g.op("Mul", g.op("Sub", pos_weight, 1), missed))
    ignored = g.op("Equal", label, ignore_index)
    loss = g.op("Where", ignored, 0, loss)
    if not normalize:
        return loss
    count = g.op("ReduceSum", g.cast(g.op("Not", ignored), dtype(x)))
    return g.op("Div", loss, g.op("Max", count, 1))


@rule("nll_loss")
def negative_likelihood(
    g: Emitter,
    logs: ir.Value,
    label: ir.Value,
    weights: ir.Value | None,
    *,
    ignore_index: int,
    reduction: str,
) -> ir.Value:
    ignored = g.op("Equal", label, ignore_index)
    label = g.op("Where", ignored, 0, label)
    share = g.const(1, dtype(logs)) if weights is None else g.op("Gather", weights, label)
    picked = g.op("Squeeze", g.op("GatherElements", logs, g.unsqueeze(label, [1]), axis=1), [1])
    loss = g.op("Where", ignored, 0, g.op("Neg", g.op("Mul", picked, share)))
    if reduction == "none":
        return loss
    loss = g.op("ReduceSum", loss, keepdims=0)
    if reduction == "mean":  # 0, not NaN, if every label is ignored
        total = g.op("ReduceSum", g.op("Where", ignored, 0, share), keepdims=0)
        loss = g.op("Div", loss, g.op("Where", g.op("Equal", total, 0), 1, total))
    return g.with_declared_rank(loss)


@rule("kldiv_loss")
def divergence(
    g: Emitter, logs: ir.Value, target: ir.Value, *, reduction: str, log_target: bool = False
) -> ir.Value:
    if log_target:
        loss = g.op("Mul", g.op("Exp", target), g.op("Sub", target, logs))
    else:
        absent = g.op("LessOrEqual", target, 0)
        ratio = g.op("Sub", g.op("Log", g.op("Where", absent, 1, target)), logs)
        loss = g.op("Where", absent, 0, g.op("Mul", target, ratio))
    if reduction == "none":
        return loss
    loss = g.op("ReduceMean" if reduction == "mean" else "ReduceSum", loss, keepdims=0)
    if reduction == "batchmean":
        loss = g.op("Div", loss, g.scalar(g.size(logs, 0), dtype(logs)))
    return g.with_declared_rank(loss)


@rule("label_smooth")
def smoothed(g: Emitter, label: ir.Value, prior: ir.Value | None, *, epsilon: float) -> ir.Value:
    if prior is None:
        prior = g.op("Reciprocal", g.cast(g.size(label, -1), dtype(label)))
    return g.op(
        "Add", g.op("Mul", label, 1 - epsilon), g.op("Mul", g.reshape(prior, [-1]), epsilon)
    )


legacy(
    "sigmoid_cross_entropy_with_logits",
    "X Label pos_weight",
    to="sigmoid_cross_entropy_with_logits_v1",
)
legacy("nll_loss", "X Label Weight")
legacy("kldiv_loss", "X Target", "Loss")
legacy("label_smooth", "X PriorDist")
