"""Losses, which recommendation models keep in their inference programs."""

from __future__ import annotations

import onnx_ir as ir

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
        return g.op("Mul", share, g.op("Max", g.op("Log", g.op("Add", chance, epsilon)), -100))

    return g.op("Neg", g.op("Add", term(p, label), term(g.op("Sub", 1, p), g.op("Sub", 1, label))))


legacy("log_loss", "Predicted Labels", "Loss")
legacy("bce_loss", "X Label")


@rule("huber_loss")
def huber(g: Emitter, x: ir.Value, label: ir.Value, *, delta: float) -> ir.Value:
    error = g.op("Abs", g.op("Sub", label, x))
    near = g.op("Min", error, delta)
    return g.op("Mul", near, g.op("Sub", error, g.op("Mul", near, 0.5)))


legacy("huber_loss", "X Y")
