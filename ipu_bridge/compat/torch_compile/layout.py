"""The order of a tensor's axes in memory. The device has one order, and `view` needs torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def dim_order(tensor: Any) -> tuple[int, ...]:
    """The axes from the outermost. A symbolic stride is read without adding a guard."""
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in tensor.stride()]
    if not all(strides):
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def laid_out(tensor: Any, order: Sequence[int]) -> Any:
    """The same values with their axes in this order in memory."""
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return (
        permuted.contiguous().permute([order.index(axis) for axis in range(tensor.ndim)]).detach()
    )
