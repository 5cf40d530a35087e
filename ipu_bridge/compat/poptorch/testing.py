"""Compare results in a program's own tests."""

from __future__ import annotations

from typing import Any

import torch

from ipu_bridge.compat.poptorch.errors import Misuse


def allclose(ref: Any, other: Any) -> bool:
    """`torch.allclose` over tensors in nested tuples and lists, which must be laid out alike."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.allclose(other, ref)
    if not isinstance(ref, tuple | list):
        raise Misuse(f"allclose takes tensors, tuples and lists; got {type(ref).__name__}.")
    is_alike = isinstance(other, tuple if isinstance(ref, tuple) else list)
    return is_alike and len(ref) == len(other) and all(map(allclose, ref, other))
