"""The handles through which a predictor's inputs and outputs are copied."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.compat.missing import Adapter
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec


class DataType(enum.Enum):
    FLOAT32 = 0
    INT64 = 1
    INT32 = 2
    UINT8 = 3
    INT8 = 4
    FLOAT16 = 5
    BOOL = 6
    FLOAT64 = 7
    BFLOAT16 = 8


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    return 2 if dtype.name == "BFLOAT16" else np.dtype(dtype.name.lower()).itemsize


class Tensor(Adapter):
    """One input or output of one predictor. It stays valid from run to run."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec
        self._data: Any = None
        self._shape: list[int] = []

    def reshape(self, shape: Sequence[int]) -> None:
        """As in Paddle, the next copy brings its own shape, so this call can be left out."""
        self._shape = [int(size) for size in shape]

    def copy_from_cpu(self, data: Array) -> None:
        if not isinstance(data, np.ndarray):
            raise InputError(f"copy_from_cpu takes a NumPy array; got {type(data).__name__}.")
        self._hold(data.copy())

    def share_external_data(self, data: Any) -> None:
        """The tensor is read at each run, and not copied now."""
        self._hold(data)

    def copy_to_cpu(self) -> Array:
        return np.array(self._contents())

    def shape(self) -> list[int]:
        return list(self._shape)

    def type(self) -> DataType:
        dtype = self._spec.dtype if self._data is None else self._contents().dtype
        if dtype is None or dtype.name.upper() not in DataType.__members__:
            raise InputError(f"Paddle Inference has no DataType for {self._spec}.")
        return DataType[dtype.name.upper()]

    def lod(self) -> list[list[int]]:
        """Tensors are dense, so there are no levels of detail."""
        return []

    def _hold(self, data: Any) -> None:
        self._shape = list(to_iarray(data).shape())
        self._data = data

    def _contents(self) -> Array:
        name = self._spec.name
        if self._data is None:
            raise InputError(
                f"{name!r} holds nothing yet. Fill each input with copy_from_cpu, and then run."
            )
        array = to_iarray(self._data).numpy()
        try:
            return array.reshape(self._shape)
        except ValueError:
            raise InputError(
                f"{name!r} was reshaped to {self._shape}, but holds {array.shape}."
            ) from None
