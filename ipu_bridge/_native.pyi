"""Dtype tables, and dense tensors with the interface of `popart::IArray`.

Whatever is wrong with a tensor or a dtype raises `ipu_bridge.errors.InputError`.
"""

from typing import Any, Literal, TypeAlias, final, overload

import numpy as np
import numpy.typing as npt

_System: TypeAlias = Literal["numpy", "onnx", "paddle", "pir", "dlpack", "popart"]
_Spelling: TypeAlias = str | int | tuple[int, int]

@overload
def convert_dtype(
    value: _Spelling, source: _System, target: Literal["numpy", "pir", "popart"]
) -> str:
    """Translate an element type from one system's spelling to another's.

    float32 is "float32" to "numpy", 1 to "onnx", 5 to "paddle" (which also reads "float32"),
    "f32" to "pir", (2, 32) to "dlpack" and "FLOAT" to "popart".
    """

@overload
def convert_dtype(value: _Spelling, source: _System, target: Literal["onnx", "paddle"]) -> int: ...
@overload
def convert_dtype(
    value: _Spelling, source: _System, target: Literal["dlpack"]
) -> tuple[int, int]: ...

@final
class IArray:
    """A dense, aligned, row-major tensor in the machine's byte order.

    It takes a NumPy array or scalar, or a CPU tensor with DLPack or the buffer protocol. A tensor
    that is already in that form is shared and kept alive; any other is copied.
    """

    def __init__(self, tensor: object) -> None: ...
    def data(self) -> int:
        """The address of the first element."""

    def dataType(self) -> str:
        """The name of the `popart::DataType`, such as "FLOAT"."""

    def rank(self) -> int: ...
    def dim(self, axis: int) -> int: ...
    def nelms(self) -> int: ...
    def shape(self) -> tuple[int, ...]: ...
    def numpy(self) -> npt.NDArray[Any]:
        """The same memory as an array, which may be the very array that was wrapped."""

    def astype(self, dtype: npt.DTypeLike) -> IArray:
        """Convert to a type of the device, or back. Returns `self` if the type is already right.

        Narrowing int64, uint64 or float64 to 32 bits refuses a value that does not fit. Narrowing
        float64, float32 or bfloat16 to float16 clamps finite values to ±65504, as the IPU does.
        Each of those has its reverse, and bfloat16 goes to float32 and back; other pairs are
        refused. Floats round to nearest even.
        """

    def _astype_portable(self, dtype: npt.DTypeLike) -> IArray:
        """`astype` as a processor without AVX2 runs it, for tests."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def saturated(self) -> bool:
        """Whether the `astype` that made this array met a finite value beyond ±65504."""
