"""The arrays that a session's graphs are fed in place of their weights.

ONNX Runtime keeps a copy of every weight for each graph, in the layout that is fastest for it.
Weights that are inputs are somewhat slower, but are held once.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.executable.constants import digest
from ipu_bridge.runtime.simulator.translation import held


class SharedConstants:
    """Holds each array once, by its content, for as long as a graph uses it."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def of(self, data: Array) -> Array:
        dense = held(data)
        return self._arrays.setdefault((dense.dtype, dense.shape, digest(dense)), dense)

    def transposed(self, value: ir.Value, data: Array) -> Array:
        """A matrix's transpose. The value becomes a view of it, so that its `data` can be freed."""
        transposed = self.of(data.T)
        if transposed.dtype == data.dtype:
            value.const_value = ir.Tensor(transposed.T, name=value.name)
        _release_mapped_pages(data)
        return transposed


def _release_mapped_pages(data: Array) -> None:
    """If the array is in a mapped file, its pages stay there until they are read again."""
    owner: Any = data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap) and owner.readonly:
        offset = data.ctypes.data - np.frombuffer(owner.obj, np.uint8).ctypes.data
        before = offset % mmap.PAGESIZE
        owner.obj.madvise(mmap.MADV_DONTNEED, offset - before, before + data.nbytes)
