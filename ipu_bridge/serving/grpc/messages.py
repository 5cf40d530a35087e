"""Tensors in gRPC's messages. Both ends check what they receive with the same code."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.errors import InputError
from ipu_bridge.interface.signature import TensorSpec
from ipu_bridge.serving.inference.parameters import check_parameters
from ipu_bridge.serving.inference.tensors import (
    DATATYPES,
    MAX_RANK,
    about,
    checked_type,
    from_bytes,
    require_all,
    spec_for,
    to_bytes,
)

# The field for each datatype's values, and what that field holds. FP16 and BF16 have none.
_TYPED_CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "INT64": ("int64_contents", "int64"),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
}


def add_tensors(message: Any, tensors: Mapping[str, Array]) -> None:
    """To a ModelInferRequest or a ModelInferResponse, as raw contents."""
    for name, array in tensors.items():
        message.tensors.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        message.raw_contents.append(to_bytes(array))


def read_tensors(message: Any, role: str, specs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    """A tensor for each of `specs`. `role` is "input" or "output"."""
    raw, tensors = message.raw_contents, dict[str, Array]()
    if raw and len(raw) != len(message.tensors):
        raise InputError(
            f"The message has {len(message.tensors)} {role}s, but raw contents for {len(raw)}."
        )
    for index, entry in enumerate(message.tensors):
        spec = spec_for(role, entry.name, specs, tensors)
        with about(f"The {role} {entry.name!r}"):
            check_parameters(parameters(entry))
            element, shape = checked_type(spec, entry.datatype, entry.shape[: MAX_RANK + 1])
            if not raw:
                tensors[entry.name] = _from_typed(entry.contents, element, shape)
            elif entry.contents.ListFields():
                raise InputError("has both raw and typed contents")
            else:
                tensors[entry.name] = _from_raw(raw[index], element, shape)
    require_all(role, specs, tensors)
    return tensors


def parameters(holder: Any) -> dict[str, object]:
    """Those of a request, a tensor or a requested output."""
    return {
        entry.key: value for entry in holder.parameters for _, value in entry.value.ListFields()
    }


def _from_raw(data: bytes, element: DType, shape: Dims) -> Array:
    if len(data) != (needed := math.prod(shape) * element.itemsize):
        raise InputError(f"needs {needed} bytes; got {len(data)}")
    return from_bytes(data, element, shape)


def _from_typed(contents: Any, element: DType, shape: Dims) -> Array:
    datatype, count = DATATYPES[element], math.prod(shape)
    given = {field.name: values for field, values in contents.ListFields()}
    if not count and not given:
        return np.empty(shape, element)
    if datatype not in _TYPED_CONTENTS:
        raise InputError(f"needs raw contents, as {datatype} has no typed ones")
    field, carrier = _TYPED_CONTENTS[datatype]
    if list(given) != [field] or len(given[field]) != count:
        found = ", ".join(f"{len(values)} in {name}" for name, values in given.items())
        raise InputError(f"needs raw contents, or {count} values in {field}; got {found or 'none'}")
    values = np.fromiter(given[field], carrier, count)
    array = values.astype(element, copy=False)
    if array is not values and not np.array_equal(array, values):
        raise InputError(f"has values that are not {datatype}")
    return array.reshape(shape)
