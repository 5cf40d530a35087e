"""Hold each constant once, however many graphs use it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir
import xxhash

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.values import constant

SMALL_BYTES = 1024  # a constant up to this size is not worth sharing


def as_bytes(data: Array) -> Array:
    """The array's memory, or a dense copy of it."""
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def digest(data: Array) -> bytes:
    return xxhash.xxh3_128_digest(as_bytes(data).data)


class ConstantPool:
    """The constants of a model's graphs, by content. One that no graph uses any more is freed.

    Lowering folds and rounds weights, so each shape's graph arrives with copies of its own.
    """

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def share(self, graph: ir.Graph) -> None:
        """Make the graph's constants dense, and the same arrays as equal ones seen before."""
        for value in graph.initializers.values():
            if (data := constant(value)) is not None and data.nbytes > SMALL_BYTES:
                dense = np.ascontiguousarray(data)
                shared = self._arrays.setdefault((dense.dtype, dense.shape, digest(dense)), dense)
                value.const_value = ir.Tensor(shared, name=value.name)
