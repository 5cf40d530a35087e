"""Broadcasting, and the checks that the shape rules of several operators share."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    Dims,
)
from ipu_bridge.dialect.values import constant, dims, rank
from ipu_bridge.errors import Refusal


def broadcast(*shapes: Dims) -> Dims:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            width = max(len(shape), len(result))
            pairs = list(zip(*((1,) * (width - len(s)) + s for s in (result, shape)), strict=True))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise Refusal(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def need(condition: object, cause: str) -> None:
    if not condition:
        raise Refusal(cause)


def static_numbers(value: ir.Value) -> list[Any]:
    """The contents of an operand that must be a constant, flattened."""
    data = constant(value)
    if data is None:
        raise Refusal("an operand that PopART reads while building is not a constant")
    return data.ravel().tolist()


def need_axes(x: ir.Value, *axes: int) -> None:
    valid = all(0 <= axis < rank(x) for axis in axes) and len(set(axes)) == len(axes)
    need(valid, f"the axes {list(axes)} do not fit the shape {dims(x)}")


def need_in_range(indices: ir.Value, size: int) -> None:
    known = constant(indices)
    if known is not None and known.size:
        low, high = known.min(), known.max()
        need(low >= 0, f"the index {low} is outside an axis of size {size}")
        need(high < size, f"the index {high} is outside an axis of size {size}")


def with_axis(shape: Dims, axis: int, *sizes: int) -> Dims:
    """The shape with one axis replaced by `sizes`, or removed if there are none."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def scatter_shape(x: ir.Value, indices: ir.Value, updates: ir.Value, *, axis: int) -> Dims:
    need_axes(x, axis)
    need_in_range(indices, dims(x)[axis])
    fits = dims(indices) == dims(updates) and rank(updates) == rank(x)
    fits = fits and with_axis(dims(updates), axis) == with_axis(dims(x), axis)
    need(fits, f"indices {dims(indices)} and updates {dims(updates)} do not fit {dims(x)}")
    return dims(x)


def need_per_channel(channels: int, *parameters: ir.Value | None) -> None:
    for value in filter(None, parameters):
        need(dims(value) == (channels,), f"{dims(value)} is not one value for {channels} channels")
