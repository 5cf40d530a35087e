"""Operators that are constants once shapes are static."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BF16, F32, I64, Array
from ipu_bridge.dialect.values import constant, dims, dtype
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, Item, rule
from ipu_bridge.lowering.rules.counted import moving_range


@rule("Constant")
def constant_(
    g: Context,
    *,
    value: Array | None = None,
    value_int: int | None = None,
    value_ints: Any = None,
    value_float: float | None = None,
    value_floats: Any = None,
) -> ir.Value:
    if value is not None:
        return g.const(value, name=g.node.outputs[0].name if value.ndim > 1 else None)
    for given, element in (
        (value_int, I64),
        (value_ints, I64),
        (value_float, F32),
        (value_floats, F32),
    ):
        if given is not None:
            return g.const(given, element)
    raise Refusal("it has no value")


@rule("Identity")
def identity(g: Context, x: Item) -> Item:
    return x


@rule("Shape")
def shape(g: Context, x: ir.Value, *, start: int = 0, end: int | None = None) -> ir.Value:
    return g.const(dims(x)[start:end], I64)


@rule("Size")
def size(g: Context, x: ir.Value) -> ir.Value:
    return g.const(math.prod(dims(x)), I64)


@rule("ConstantOfShape")
def constant_of_shape(g: Context, shape: ir.Value, *, value: Array | None = None) -> ir.Value:
    fill = np.zeros((), F32) if value is None else value.reshape(())
    return g.expand(g.const(fill), g.ints(shape, "shape"))


@rule("Range")
def range_(
    g: Context, start: ir.Value, limit: ir.Value, delta: ir.Value, *, stash_type: int = 1
) -> ir.Value:
    moves = constant(start) is None or constant(limit) is None
    if moves and (numbers := moving_range(g, start, limit, g.number(delta, "delta"))):
        return numbers
    first, last, step = g.number(start, "start"), g.number(limit, "limit"), g.number(delta, "delta")
    if step == 0:
        raise Refusal("its step is zero")
    if dtype(start).kind == "f":
        count = max(0, math.ceil((last - first) / step))
    else:
        count = max(0, -((first - last) // step))
    g.reserve([count], I64)
    return g.const(first + np.arange(count) * step, dtype(start))


@rule("EyeLike")
def eye_like(g: Context, x: ir.Value, *, dtype: int | None = None, k: int = 0) -> ir.Value:
    element = ir.DataType(dtype or cast(int, x.dtype)).numpy()
    rows, columns = dims(x)
    g.reserve([rows, columns], element)
    return g.const(np.eye(rows, columns, k, F32 if element == BF16 else element))
