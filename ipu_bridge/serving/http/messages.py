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

from ipu_bridge.base.dtypes import BF16, Array, Dims, DType
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.inference.parameters import check_parameters
from ipu_bridge.serving.inference.tensors import (
    DATATYPES,
    about,
    checked_type,
    from_bytes,
    require_all,
    spec_for,
    to_bytes,
)

JSON_LENGTH_HEADER = "inference-header-content-length"
# By the dtype's kind; floats take either sort of number.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}
_JSON_WEIGHTS = {b",": 1, b"[": 2, b"{": 5, b'"': 1}


def pack(
    fields: Mapping[str, Any], side: str, tensors: Mapping[str, Array], binary: Container[str]
) -> tuple[bytes, dict[str, str]]:
    """A message's body and headers. `side` is "inputs" or "outputs"."""
    blobs = {name: to_bytes(array) for name, array in tensors.items() if name in binary}
    entries = [_entry(name, array, blobs.get(name)) for name, array in tensors.items()]
    text = json.dumps({**fields, side: entries}).encode()
    if not blobs:
        return text, {"content-type": "application/json"}
    headers = {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
    return b"".join([text, *blobs.values()]), headers


def unpack(
    body: bytes, json_length: str | None, side: str, specs: Mapping[str, TensorSpec]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The message's JSON, and a tensor for each of `specs`."""
    offset = _json_end(body, json_length)
    message, role = json_object(body[:offset]), side.removesuffix("s")
    with about("The message"):
        entries = objects(message.get(side, []), side)
    tensors: dict[str, Array] = {}
    for entry in entries:
        name = entry["name"]
        spec = spec_for(role, name, specs, tensors)
        with about(f"The {role} {name!r}"):
            tensors[name], offset = _tensor(entry, spec, body, offset)
    require_all(role, specs, tensors)
    if offset != len(body):
        raise InputError(
            f"{len(body) - offset} bytes follow the data of the {side} {list(tensors)}."
        )
    return message, tensors


def json_object(text: bytes) -> dict[str, Any]:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}") from None
    if not isinstance(message, dict):
        raise InputError("The body must be a JSON object.")
    return message


def json_weight(body: bytes, json_length: str | None) -> int:
    """About how many numbers would take as much memory as the message's JSON, once parsed."""
    end = _json_end(body, json_length)
    return sum(body.count(mark, 0, end) * weight for mark, weight in _JSON_WEIGHTS.items())


def objects(given: Any, field: str) -> Sequence[Mapping[str, Any]]:
    if not isinstance(given, list) or not all(
        type(e) is dict and type(e.get("name")) is str for e in given
    ):
        raise InputError(f'needs "{field}" to be a list of objects, each with a name')
    return given


def parameters(holder: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those that are null count as not given."""
    found = holder.get("parameters") or {}
    if not isinstance(found, dict):
        raise InputError('has "parameters" that are not an object')
    return {key: value for key, value in found.items() if value is not None}


def _entry(name: str, array: Array, blob: bytes | None) -> dict[str, Any]:
    entry = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
    if blob is None:
        return {**entry, "data": array.ravel().tolist()}
    return {**entry, "parameters": {"binary_data_size": len(blob)}}


def _json_end(body: bytes, length: str | None) -> int:
    if length is not None and not (
        length.isdecimal() and len(length) < 20 and int(length) <= len(body)
    ):
        raise InputError(f"{JSON_LENGTH_HEADER} does not fit the body of {len(body)} bytes.")
    return len(body) if length is None else int(length)


def _tensor(
    entry: Mapping[str, Any], spec: TensorSpec, body: bytes, offset: int
) -> tuple[Array, int]:
    """The tensor, and where the next one's bytes start."""
    element, shape = checked_type(spec, entry.get("datatype"), entry.get("shape"))
    check_parameters(settings := parameters(entry))
    if (size := settings.get("binary_data_size")) is None:
        return _from_json(_flat(entry.get("data"), shape), element).reshape(shape), offset
    needed = math.prod(shape) * element.itemsize
    if size != needed or offset + needed > len(body) or "data" in entry:
        raise InputError(
            f"needs {needed} bytes and no other data; binary_data_size is {reprlib.repr(size)}, "
            f"and {len(body) - offset} bytes are left"
        )
    return from_bytes(body, element, shape, offset), offset + needed


def _flat(data: Any, shape: Dims) -> list[Any]:
    """The data is one list of values, or has a level of lists for each axis."""
    if not isinstance(data, list):
        raise InputError('needs a list as "data", or a binary_data_size')
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if not all(type(row) is list and len(row) == size for row in data):
                raise InputError(f"has data that is not nested as its shape {list(shape)} says")
            data = [item for row in data for item in row]
        if data and type(data[0]) is list:
            raise InputError(f"has data that is nested deeper than its shape {list(shape)}")
    if len(data) != math.prod(shape):
        raise InputError(f"needs {math.prod(shape)} values; got {len(data)}")
    return data


def _from_json(values: list[Any], element: DType) -> Array:
    """NumPy alone would turn strings and fractions into whatever was asked for."""
    try:
        if set(map(type, values)) <= _JSON_TYPES.get(element.kind, {int, float}):
            with np.errstate(over="raise"):
                given = np.array(values, float if element == BF16 else element)
                array = given.astype(element, copy=False)
            # NumPy does not see bfloat16 overflow.
            if array is given or np.array_equal(np.isinf(array), np.isinf(given)):
                return array
    except (OverflowError, FloatingPointError):
        pass
    raise InputError(f"has values that are not {DATATYPES[element]}")
