"""Convert tensors between the host's dtypes and those that a graph holds."""

from __future__ import annotations

from ipu_bridge.base.dtypes import U32, U64, Array, DType
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import InputError


def to_device(array: IArray, name: str, element: DType) -> IArray:
    try:
        return array.astype(element)
    except InputError as error:
        raise InputError(f"The input {name!r} cannot go to the device: {error}") from None


def as_held(data: Array, element: DType) -> Array:
    """A variable's value in another dtype. The device holds every integer or boolean as int32."""
    if data.dtype == element:
        return data
    if element.kind in "biu":  # its range was checked when it was given
        return data.astype(U32 if element == U64 else element).astype(element, copy=False)
    return IArray(data).astype(element).numpy()
