"""Read the weights of a saved model, such as a `.pdiparams` file.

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


def read_parameters(
    given: Path | bytes, types: Mapping[str, TensorType]
) -> dict[str, NDArray[Any]]:
    """From a combined file, its content, or a folder with a file for each."""
    if isinstance(given, bytes):
        return _records(given, types, "The weights in memory")
    if given.is_dir():
        return _from_folder(given, types)
    return _records(_mapped(given), types, str(given))


def _mapped(path: Path) -> mmap.mmap:
    checked_size(path, "the weights")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _from_folder(folder: Path, types: Mapping[str, TensorType]) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name in sorted(types):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FileError(f"The parameter {name!r} names a file outside the folder {folder}.")
        path = folder / name
        if not path.is_file():
            raise FileError(
                f"The folder {folder} has no file for the parameter {name!r}. If one file holds "
                "all the weights, give both paths as (program, weights)."
            )
        # A mapping keeps its file open, and there may be thousands of files.
        arrays[name] = _records(_mapped(path), {name: types[name]}, str(path))[name].copy()
    return arrays


def _records(
    file: mmap.mmap | bytes, types: Mapping[str, TensorType], label: str
) -> dict[str, NDArray[Any]]:
    arrays, offset, name = {}, 0, ""
    for name in sorted(types):
        try:
            arrays[name], offset = _record(file, offset, types[name])
        except _BadRecord as fault:
            raise FileError(
                f"{label}: the parameter {name!r} at offset {offset} {fault}."
            ) from None
    if offset != len(file):
        raise FileError(
            f"{label}: {len(file) - offset} bytes follow the last parameter, {name!r}, at offset "
            f"{offset}. The weights may belong to another program."
        )
    return arrays


def _record(file: mmap.mmap | bytes, offset: int, expected: TensorType) -> tuple[NDArray[Any], int]:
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
