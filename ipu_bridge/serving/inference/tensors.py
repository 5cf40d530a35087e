"""Datatypes, a tensor's bytes, and the checks that both ends make of the tensors in a message."""

from __future__ import annotations

import contextlib
import math
import reprlib
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ipu_bridge.base.dtypes import BF16, BOOL, Array, Dims, DType
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec

DTYPES: dict[str, DType] = {
    "BOOL": BOOL,
    "BF16": BF16,
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
}
# Only classifications are text: arrays of `str` objects.
DATATYPES = {element: name for name, element in DTYPES.items()} | {np.dtype(object): "BYTES"}
MAX_RANK = 32


def datatype_of(spec: TensorSpec) -> str:
    """It is empty if the source declares none."""
    return "" if spec.dtype is None else DATATYPES.get(spec.dtype, "")


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Make a sentence of an InputError that has only its end, such as "needs 24 bytes"."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject} {error}.") from None


def spec_for(
    role: str, name: str, specs: Mapping[str, TensorSpec], seen: Collection[str]
) -> TensorSpec:
    """`role` is "input" or "output", and `seen` has the names earlier in the message."""
    if name not in specs:
        raise InputError(f"The {role} {name[:200]!r} is unknown; the model has {list(specs)}.")
    if name in seen:
        raise InputError(f"The {role} {name!r} is given twice.")
    return specs[name]


def require_all(role: str, specs: Mapping[str, TensorSpec], seen: Collection[str]) -> None:
    for name in specs:
        if name not in seen:
            raise InputError(f"The {role} {name!r} is missing.")


def checked_type(spec: TensorSpec, datatype: object, shape: object) -> tuple[DType, Dims]:
    """The dtype and shape that a message claims, if `spec` allows them. Use it under `about`."""
    element = DTYPES.get(datatype) if isinstance(datatype, str) else None
    if element is None or (spec.dtype is not None and element != spec.dtype):
        wanted = datatype_of(spec) or "of a numeric tensor"
        raise InputError(f"must have the datatype {wanted}; got {reprlib.repr(datatype)}")
    if (
        not isinstance(shape, list)
        or len(shape) > MAX_RANK
        or not all(type(n) is int and 0 <= n < 2**31 for n in shape)
    ):
        raise InputError("needs a shape that is a list of sizes")
    if fault := spec.mismatch(tuple(shape)):
        raise InputError(fault)
    if math.prod(filter(None, shape)) >= 2**48:  # NumPy refuses it even when another size is 0
        raise InputError(f"cannot have the shape {shape}")
    return element, tuple(shape)


def from_bytes(data: bytes, element: DType, shape: Dims, offset: int = 0) -> Array:
    """A view if possible. The caller has checked that there are enough bytes."""
    array: Array = np.ndarray(shape, element, data, offset)
    if element == BOOL:
        return np.asarray(array.view(np.uint8) != 0)
    return array if array.flags.aligned else array.copy()


def to_bytes(array: Array) -> bytes:
    """In row-major order. Each string has its length before it, in four bytes."""
    if array.dtype != object:
        return array.tobytes()
    encoded = (text.encode() for text in array.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in encoded)
