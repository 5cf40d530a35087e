"""Work on constants that repeat (NumPy views with a stride of 0) without copying."""

from __future__ import annotations

import numpy as np

from ipu_bridge import _native
from ipu_bridge.base.dtypes import Array, DType


def unrepeated(data: Array) -> Array:
    """The smallest view, of the same rank, that broadcasts back to `data`."""
    if all(data.strides):
        return data
    return data[tuple(slice(None if stride else 1) for stride in data.strides)]


def converted(data: Array, element: DType) -> Array:
    """`data` in another dtype. Half precision saturates, and narrowing is checked."""
    result = _native.IArray(unrepeated(data)).astype(element).numpy()
    return result if result.shape == data.shape else np.broadcast_to(result, data.shape)
