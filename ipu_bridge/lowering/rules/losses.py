"""Classification losses."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I32
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.softmax import softmax_along


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    g: Context,
    scores: ir.Value,
    labels: ir.Value,
    weights: ir.Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> ir.Value:
    if reduction not in ("none", "sum", "mean"):
        raise Refusal(f"its reduction {reduction!r} is not 'none', 'sum' or 'mean'")
    if dims(labels) != dims(scores)[:1] + dims(scores)[2:]:
        raise Refusal(f"labels of shape {dims(labels)} do not fit scores of shape {dims(scores)}")
    ignored = g.const(False) if ignore_index is None else g.op("Equal", labels, ignore_index)
    labels = g.cast(labels if ignore_index is None else g.where(ignored, 0, labels), I32)
    starts = np.arange(math.prod(dims(labels)), dtype=I32).reshape(dims(labels)) * dims(scores)[1]
    flat = g.reshape(g.move_axis(scores, 1, -1), [math.prod(dims(scores))])
    picked = g.gather(flat, g.add(labels, starts), 0)
    with g.full_precision():
        real = F32 if dtype(scores) == F16 else dtype(scores)
        losses = g.op("Neg", g.cast(picked, real))
        counts = g.full(dims(labels), 1, real)
        if weights:
            counts = g.cast(g.gather(weights, labels, 0), real)
            losses = g.mul(losses, counts)
        if ignore_index is not None:
            losses, counts = g.where(ignored, 0, losses), g.where(ignored, 0, counts)
        if reduction != "none":
            losses = g.reduce("ReduceSum", losses, range(rank(labels)))
        if reduction == "mean":
            losses = g.div(losses, g.reduce("ReduceSum", counts, range(rank(labels))))
        return g.cast(losses, dtype(scores))


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    g: Context,
    logits: ir.Value,
    labels: ir.Value,
    weights: ir.Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> tuple[ir.Value, ir.Value]:
    scores = softmax_along(g, "LogSoftmax", logits, 1)
    loss = negative_log_likelihood(
        g, scores, labels, weights, reduction=reduction, ignore_index=ignore_index
    )
    return loss, scores
