"""The element types of the host and of the device."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Dims = tuple[int, ...]

BOOL = np.dtype("bool")
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16 = np.dtype(ml_dtypes.bfloat16)

HALF_MAX = 65504.0

DEVICE_DTYPES = frozenset({F32, F16, I32, U32, BOOL, I8, U8, I16, U16})
NARROWER = {I64: I32, U64: U32, F64: F32}  # what the device holds in place of a 64-bit type
HOST_DTYPES = DEVICE_DTYPES | {*NARROWER, BF16}  # of a model's inputs and outputs
