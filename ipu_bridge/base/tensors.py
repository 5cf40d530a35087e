"""Any framework's tensor to an `IArray` without copying, and a NumPy result back.

Neither Paddle nor PyTorch is imported here: whoever holds such a tensor has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from ipu_bridge._native import IArray, convert_dtype
from ipu_bridge.errors import InputError

__all__ = ["IArray", "Strings", "from_numpy_like", "to_iarray"]


class Strings:
    """A tensor of strings, which only the host can take. It is read as an IArray is."""

    dtype = np.dtype(object)

    def __init__(self, tensor: object) -> None:
        self._array = np.array(tensor, object)
        if not all(isinstance(item, str) for item in self._array.flat):
            raise InputError("It must hold strings, in rows of one length")

    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def numpy(self) -> npt.NDArray[Any]:
        return self._array


def to_iarray(tensor: object) -> IArray:
    """Wrap a NumPy, Paddle, PyTorch, DLPack or buffer tensor; a dense one is not copied."""
    if type(tensor) is np.ndarray:
        return IArray(tensor)
    if isinstance(tensor, IArray):
        return tensor
    if _is_instance(tensor, "paddle", "Tensor"):
        return _from_paddle(tensor)
    if _is_instance(tensor, "torch", "Tensor"):
        return _from_torch(tensor)
    if _is_instance(tensor, "paddle.base.core", "DenseTensor"):  # The static graph's tensor.
        _refuse_lod(tensor)
        return _from_paddle(sys.modules["paddle"].Tensor(tensor))
    return IArray(tensor)


def from_numpy_like(example: object) -> Callable[[npt.NDArray[Any]], Any]:
    """The function that makes a fresh NumPy result the same kind of tensor as `example`.

    A PyTorch tensor shares the result's memory, and a Paddle one has a copy. Others get the result.
    """
    if _is_instance(example, "paddle", "Tensor"):
        return _to_paddle
    if _is_instance(example, "torch", "Tensor"):
        return _to_torch
    return _unchanged


def _is_instance(value: object, module: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _from_paddle(tensor: Any) -> IArray:
    if not tensor.is_dense():
        raise InputError("The paddle.Tensor is sparse or distributed; make it dense first")
    _refuse_lod(tensor.get_tensor())
    return IArray(tensor.detach())  # Paddle exports no tensor that wants a gradient.


def _refuse_lod(dense_tensor: Any) -> None:
    if dense_tensor.lod():
        raise InputError(
            "The Paddle tensor has LoD (sequences of different lengths), but an IPU needs fixed "
            "shapes; pad the sequences to one length"
        )


def _from_torch(tensor: Any) -> IArray:
    # A lazily negated or conjugated view's memory does not hold its values.
    return IArray(tensor.detach().resolve_conj().resolve_neg())


def _unchanged(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return array


def _to_paddle(array: npt.NDArray[Any]) -> Any:
    array = _shareable(array)
    if array.dtype == np.uint16:
        raise InputError(
            "Paddle would read a uint16 result as bfloat16; pass NumPy arrays to get NumPy results"
        )
    convert_dtype(array.dtype.name, "numpy", "paddle")  # Refuses a type that Paddle lacks.
    paddle = sys.modules["paddle"]
    if _is_from_ml_dtypes(array):
        return paddle.from_dlpack(_bits(array)).clone().view(array.dtype.name)
    # A copy, since Paddle's worker threads deadlock on the GIL when they free NumPy's memory.
    # Wide unsigned types have no kernels, so they can neither be copied nor reach a worker.
    tensor = paddle.from_dlpack(array)
    return tensor if array.dtype in (np.uint32, np.uint64) else tensor.clone()


def _to_torch(array: npt.NDArray[Any]) -> Any:
    array = _shareable(array)
    torch = sys.modules["torch"]
    if _is_from_ml_dtypes(array):
        return torch.from_numpy(_bits(array)).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _shareable(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Neither framework takes negative strides, and both would write to read-only memory."""
    array = IArray(array).numpy()
    return array if array.flags.writeable else array.copy()


def _is_from_ml_dtypes(array: npt.NDArray[Any]) -> bool:
    """NumPy cannot export such a type, so it crosses as integers of its width."""
    return array.dtype.type.__module__ == "ml_dtypes"


def _bits(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return array.view(f"i{array.itemsize}")
