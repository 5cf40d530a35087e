"""Read a `.pdiparams` file.

Records follow each other with no names, count or padding, in the order of the sorted parameter
names. Each is: u32 version, u64 LoD levels, u32 version, i32 n, n bytes of TensorDesc, the data.
"""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ipu_bridge import _native
from ipu_bridge.base.files import checked_size
from ipu_bridge.errors import FileError, InputError
from ipu_bridge.frontends.paddle.messages import TensorDesc
from ipu_bridge.frontends.paddle.program import TensorType

MAX_PARAMETER_BYTES = 16 * 2**30
_MAX_DESCRIPTION_BYTES = 1024
_HEADER = struct.Struct("<IQIi")


class _BadRecord(Exception):
    pass


def read_parameters(path: Path, types: Mapping[str, TensorType]) -> dict[str, NDArray[Any]]:
    """Read-only views of the mapped file."""
    checked_size(path, "the weights")
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays, offset, name = {}, 0, ""
    for name in sorted(types):
        try:
            arrays[name], offset = _record(mapped, offset, types[name])
        except _BadRecord as fault:
            raise FileError(f"{path}: the parameter {name!r} at offset {offset} {fault}.") from None
    if offset != len(mapped):
        raise FileError(
            f"{path}: {len(mapped) - offset} bytes follow the last parameter, {name!r}, at offset "
            f"{offset}. The weights may belong to another program."
        )
    return arrays


def _record(file: mmap.mmap, offset: int, expected: TensorType) -> tuple[NDArray[Any], int]:
    def end_of(start: int, size: int) -> int:
        if start + size > len(file):
            raise _BadRecord(f"is cut short: the file is truncated at {len(file)} bytes")
        return start + size

    start = end_of(offset, _HEADER.size)
    version, levels, tensor_version, described = _HEADER.unpack_from(file, offset)
    if version:
        raise _BadRecord(f"has the unknown version {version}; is this a .pdiparams file?")
    if levels:
        raise _BadRecord(f"has {levels} LoD level(s); only dense tensors are supported")
    if tensor_version:
        raise _BadRecord(f"has the unknown tensor version {tensor_version}")
    if not 0 <= described <= _MAX_DESCRIPTION_BYTES:
        raise _BadRecord(f"claims a description of {described} bytes")
    data = end_of(start, described)
    dtype, shape = _description(file[start:data])
    size = math.prod(shape) * dtype.itemsize
    if (
        min(shape, default=0) < 0
        or math.prod(filter(None, shape)) * dtype.itemsize > MAX_PARAMETER_BYTES
    ):
        raise _BadRecord(f"has the shape {shape}; the limit is {MAX_PARAMETER_BYTES >> 30} GiB")
    if (dtype, shape) != expected:
        raise _BadRecord(
            f"is {dtype} {shape}, but the program expects {expected.dtype} {expected.shape}; "
            "the two files do not belong together"
        )
    end = end_of(data, size)
    return np.frombuffer(file, dtype, math.prod(shape), data).reshape(shape), end


def _description(data: bytes) -> TensorType:
    try:
        described = TensorDesc.FromString(data)
        dtype = _native.convert_dtype(described.data_type, "paddle", "numpy")
    except (DecodeError, InputError) as error:
        raise _BadRecord(f"has a damaged description ({str(error).rstrip('.')})") from None
    return TensorType(np.dtype(str(dtype)), tuple(described.dims))
