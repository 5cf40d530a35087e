"""Operands that PopTorch casts by itself, and whose types torch refuses."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

# An IPU has no int64, so programs often hold class labels in int32.
_TAKING_LABELS = {functional.cross_entropy, functional.nll_loss, functional.one_hot}
_PRODUCTS = ("addmm", "baddbmm", "bmm", "matmul", "mm")
_TAKING_ONE_FLOAT_TYPE = {
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in _PRODUCTS),
    torch.Tensor.__matmul__,
    torch.einsum,
    functional.binary_cross_entropy,
    functional.cross_entropy,
    functional.nll_loss,
}
_NORMS = {functional.group_norm, functional.layer_norm}
_NORMS_WITH_STATISTICS = {functional.batch_norm, functional.instance_norm}


class ImplicitCasts(TorchFunctionMode):  # type: ignore[misc]
    """Widens int32 labels, and float16 operands that meet float32 in a product, loss or norm."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = (args, kwargs or {})
        if function in _TAKING_LABELS:
            operands = _cast(operands, torch.int32, torch.int64)
        if function in _TAKING_ONE_FLOAT_TYPE and _holds(operands, torch.float32):
            operands = _cast(operands, torch.float16, torch.float32)
        args, kwargs = operands
        if function in _NORMS and _holds(args[:1], torch.float32):
            args, kwargs = _cast(operands, torch.float16, torch.float32)
        if (
            function in _NORMS_WITH_STATISTICS
            and _holds(args[:1], torch.float32)
            and _holds(operands, torch.float16)
        ):
            # Running statistics are updated in place, so the input is cast and not they.
            return function(args[0].half(), *args[1:], **kwargs).float()
        return function(*args, **kwargs)


def _holds(operands: Any, dtype: torch.dtype) -> bool:
    return _pytree.tree_any_only(torch.Tensor, lambda x: x.dtype == dtype, operands)


def _cast(operands: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return _pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, operands
    )
