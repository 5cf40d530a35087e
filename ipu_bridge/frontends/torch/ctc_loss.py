"""The CTC loss in plain operations of fixed shapes, since torch's exporter has none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NEVER = -1e30  # the logarithm of probability zero; minus infinity would make gradients NaN


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The forward algorithm, unrolled over time, for a batch with padded targets.

    Its gradient is the exact one. torch's differs by a term that a log-softmax before it cancels.
    """
    if log_probs.dim() != 3 or targets.dim() != 2:
        return NotImplemented
    frames, sizes = (
        torch.as_tensor(x).long().reshape(-1, 1) for x in (input_lengths, target_lengths)
    )
    steps, rows, _ = log_probs.shape
    labels = torch.where(torch.arange(targets.shape[1]) < sizes, targets.long(), blank)
    # A path goes through the labels with a blank before each, and one after the last.
    states = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = functional.pad(states, (0, 1), value=blank)
    may_skip = states != _shifted(states, 2, blank)
    positions = torch.arange(states.shape[1])
    scores = log_probs.float().gather(2, states.expand(steps, -1, -1)).clamp(min=_NEVER)
    reached = torch.where(positions == 0, 0.0, _NEVER).expand(rows, -1)
    for step, score in enumerate(scores.unbind(0)):
        skipping = torch.where(may_skip, _shifted(reached, 2, _NEVER), _NEVER)
        ways = torch.stack([reached, _shifted(reached, 1, _NEVER), skipping])
        reached = torch.where(frames > step, _log_sum(ways, 0) + score, reached)
    is_end = (positions == 2 * sizes) | (positions == 2 * sizes - 1)
    losses = -_log_sum(torch.where(is_end, reached, _NEVER), 1)
    losses = torch.where(losses > -_NEVER / 2, 0.0 if zero_infinity else torch.inf, losses)
    if reduction == "mean":
        losses = (losses / sizes.flatten().clamp(min=1)).mean()
    return (losses.sum() if reduction == "sum" else losses).to(log_probs.dtype)


def _shifted(x: Tensor, count: int, fill: float) -> Tensor:
    return functional.pad(x, (count, 0), value=fill)[:, :-count]


def _log_sum(x: Tensor, axis: int) -> Tensor:
    largest = x.amax(axis, keepdim=True)
    return (x - largest).exp().sum(axis).log() + largest.squeeze(axis)
