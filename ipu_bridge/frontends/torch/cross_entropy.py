"""torch's cross-entropy, written with the operations that its exporter keeps."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The exporter knows neither label smoothing nor probabilities as targets."""
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if not label_smoothing and not target.is_floating_point():
        return functional.cross_entropy(
            input, target, weight, ignore_index=ignore_index, reduction=reduction
        )
    axis = min(1, input.dim() - 1)
    scores = input.log_softmax(axis)
    weighted = scores.movedim(axis, -1) * (1 if weight is None else weight)
    if target.is_floating_point():
        own, uniform = -(weighted * target.movedim(axis, -1)).sum(-1), -weighted.mean(-1)
        count = own.numel()
    else:
        counts = target != ignore_index
        own = functional.nll_loss(
            scores, target, weight, ignore_index=ignore_index, reduction="none"
        )
        uniform = -weighted.mean(-1) * counts
        count = (counts if weight is None else weight[target * counts] * counts).sum()
    losses = own * (1 - label_smoothing) + uniform * label_smoothing
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]
