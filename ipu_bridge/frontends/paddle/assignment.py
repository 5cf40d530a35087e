"""Copy weights into a live Paddle layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import from_numpy_like
from ipu_bridge.errors import OptionError


def assign(tensors: Mapping[str, Any], weights: Mapping[str, Array]) -> None:
    """All weights are checked before any is written."""
    for name, array in weights.items():
        if name not in tensors or tuple(tensors[name].shape) != array.shape:
            raise OptionError(f"The layer has no parameter {name!r} of shape {array.shape}.")
    for name, array in weights.items():
        tensors[name].set_value(from_numpy_like(tensors[name])(array).astype(tensors[name].dtype))
