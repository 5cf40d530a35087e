"""Tensors in the protocol's messages: JSON, then the bytes of the binary tensor extension.

Both sides check what they receive against the model's signature with the same code.
"""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import BF16, BOOL, Array, DType
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec

JSON_LENGTH_HEADER = "inference-header-content-length"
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
DATATYPES = {element: name for name, element in DTYPES.items()}
# By the dtype's kind; floats take either sort of number.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}
_JSON_WEIGHTS = {b",": 1, b"[": 2, b"{": 5, b'"': 1}
_MAX_RANK = 32


def describe(spec: TensorSpec) -> dict[str, Any]:
    """What the source does not declare is an empty datatype, or one free dimension."""
    shape = [
        n if isinstance(n, int) else -1 for n in ((None,) if spec.shape is None else spec.shape)
    ]
    return {"name": spec.name, "datatype": DATATYPES.get(spec.dtype, ""), "shape": shape}  # type: ignore[arg-type]


def pack(
    fields: Mapping[str, Any], side: str, tensors: Mapping[str, Array], binary: Container[str]
) -> tuple[bytes, dict[str, str]]:
    """A message's body and headers. `side` is "inputs" or "outputs"."""
    blobs = {name: array.tobytes() for name, array in tensors.items() if name in binary}
    entries = [_entry(name, array, blobs.get(name)) for name, array in tensors.items()]
    text = json.dumps({**fields, side: entries}).encode()
    if not blobs:
        return text, {"content-type": "application/json"}
    headers = {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
    return b"".join([text, *blobs.values()]), headers


def _entry(name: str, array: Array, blob: bytes | None) -> dict[str, Any]:
    entry = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
    if blob is None:
        return {**entry, "data": array.ravel().tolist()}
    return {**entry, "parameters": {"binary_data_size": len(blob)}}


def unpack(
    body: bytes, json_length: str | None, side: str, specs: Mapping[str, TensorSpec]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The message's JSON, and a tensor for each of `specs`."""
    message, offset = _json_part(body, json_length)
    role, tensors = side[:-1], {}
    try:
        entries = objects(message.get(side, []), side)
    except InputError as error:
        raise InputError(f"The message {error}.") from None
    for entry in entries:
        name = entry["name"]
        if name not in specs or name in tensors:
            fault = (
                "is given twice" if name in tensors else f"is unknown; the model has {list(specs)}"
            )
            raise InputError(f"The {role} {name[:200]!r} {fault}.")
        try:
            tensors[name], offset = _tensor(entry, specs[name], body, offset)
        except InputError as error:
            raise InputError(f"The {role} {name!r} {error}.") from None
    if len(tensors) < len(specs):
        raise InputError(f"The {role} {next(n for n in specs if n not in tensors)!r} is missing.")
    if offset != len(body):
        raise InputError(
            f"{len(body) - offset} bytes follow the data of the {side} {list(tensors)}."
        )
    return message, tensors


def json_weight(body: bytes, json_length: str | None) -> int:
    """About how many numbers would take as much memory as the message's JSON, once parsed."""
    end = json_end(body, json_length)
    return sum(body.count(mark, 0, end) * weight for mark, weight in _JSON_WEIGHTS.items())


def objects(given: Any, field: str) -> Sequence[Mapping[str, Any]]:
    if not isinstance(given, list) or not all(
        type(e) is dict and type(e.get("name")) is str for e in given
    ):
        raise InputError(f'needs "{field}" to be a list of objects, each with a name')
    return given


def parameters(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    found = holder.get("parameters") or {}
    if not isinstance(found, dict):
        raise InputError('has "parameters" that are not an object')
    return found


def json_end(body: bytes, length: str | None) -> int:
    if length is not None and not (
        length.isdecimal() and len(length) < 20 and int(length) <= len(body)
    ):
        raise InputError(f"{JSON_LENGTH_HEADER} does not fit the body of {len(body)} bytes.")
    return len(body) if length is None else int(length)


def _json_part(body: bytes, length: str | None) -> tuple[dict[str, Any], int]:
    end = json_end(body, length)
    try:
        message = json.loads(body[:end])
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}") from None
    if not isinstance(message, dict):
        raise InputError("The body must be a JSON object.")
    return message, end


def _tensor(
    entry: Mapping[str, Any], spec: TensorSpec, body: bytes, offset: int
) -> tuple[Array, int]:
    datatype, shape = entry.get("datatype"), entry.get("shape")
    element = DTYPES.get(datatype) if isinstance(datatype, str) else None
    if element is None or (spec.dtype is not None and element != spec.dtype):
        wanted = describe(spec)["datatype"] or "of a numeric tensor"
        raise InputError(f"must have the datatype {wanted}; got {reprlib.repr(datatype)}")
    if (
        type(shape) is not list
        or len(shape) > _MAX_RANK
        or not all(type(n) is int and 0 <= n < 2**31 for n in shape)
    ):
        raise InputError("needs a shape that is a list of sizes")
    if fault := spec.mismatch(tuple(shape)):
        raise InputError(fault)
    if math.prod(filter(None, shape)) >= 2**48:
        raise InputError(f"cannot have the shape {shape}")
    count, size = math.prod(shape), parameters(entry).get("binary_data_size")
    if size is None:
        return _from_json(entry.get("data"), element, count).reshape(shape), offset
    needed = count * element.itemsize
    if size != needed or offset + needed > len(body) or "data" in entry:
        raise InputError(
            f"needs {needed} bytes and no other data; binary_data_size is {reprlib.repr(size)}, "
            f"and {len(body) - offset} bytes are left"
        )
    return _from_bytes(body, offset, element, shape), offset + needed


def _from_bytes(body: bytes, offset: int, element: DType, shape: Sequence[int]) -> Array:
    array: Array = np.ndarray(shape, element, body, offset)
    if element == BOOL:
        return np.asarray(array.view(np.uint8) != 0)
    return array if array.flags.aligned else array.copy()


def _from_json(data: Any, element: DType, count: int) -> Array:
    """Flat or nested. NumPy alone would turn strings and fractions into whatever was asked for."""
    if not isinstance(data, list):
        raise InputError('needs a list as "data", or a binary_data_size')
    kinds = set(map(type, data))
    while kinds == {list}:
        data = [item for row in data for item in row]
        kinds = set(map(type, data))
    if len(data) != count:
        raise InputError(f"needs {count} values; got {len(data)}")
    try:
        if kinds <= _JSON_TYPES.get(element.kind, {int, float}):
            with np.errstate(over="raise"):
                given = np.array(data, float if element == BF16 else element)
                array = given.astype(element, copy=False)
            # NumPy does not see bfloat16 overflow.
            if array is given or np.array_equal(np.isinf(array), np.isinf(given)):
                return array
    except (OverflowError, FloatingPointError):
        pass
    raise InputError(f"has values that are not {DATATYPES[element]}")
