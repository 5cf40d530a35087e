"""Operators that make a tensor, copy one or describe one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, F64, I32, I64
from ipu_bridge.dialect import values
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints, Number, paddle_dtype
from ipu_bridge.frontends.paddle.registry import legacy, rule

_LITERAL_SIZE = 64  # up to here a filled tensor is a constant, which other rules can read


def filled(g: Emitter, shape: Ints, fill: ir.Value) -> ir.Value:
    sizes, data = g.known(shape), values.constant(fill)
    if sizes is not None and data is not None and 0 < math.prod(sizes) <= _LITERAL_SIZE:
        return g.const(np.full(sizes, data))
    return g.op("Expand", fill, g.vector(shape))


@rule("full", "full_int_array")
def full(g: Emitter, *, value: Any, dtype: str, shape: Ints | None = None) -> ir.Value:
    if shape is None:
        return g.const(value, paddle_dtype(dtype))
    return filled(g, shape, g.scalar(value, paddle_dtype(dtype)))


@rule("full_with_tensor")
def full_with_tensor(
    g: Emitter, value: Number, shape: Ints, *, dtype: str | int, str_value: str = ""
) -> ir.Value:
    if str_value and not isinstance(value, ir.Value):  # the float attribute has rounded it
        value = int(str_value) if str_value.lstrip("-").isdigit() else float(str_value)
    return filled(g, shape, g.scalar(value, paddle_dtype(dtype)))


legacy(
    "fill_constant", "ValueTensor|@value ShapeTensor|ShapeTensorList*|@shape", to="full_with_tensor"
)


@rule("full_like")
def full_like(
    g: Emitter, x: ir.Value, value: Number, *, dtype: str | int | None = None
) -> ir.Value:
    return filled(g, g.op("Shape", x), g.scalar(value, paddle_dtype(dtype, values.dtype(x))))


legacy("fill_any_like", "X @value", to="full_like")


@rule("assign", "assign_out", "share_data", "conj")
def assign(g: Emitter, x: ir.Value, _: ir.Value | None = None) -> ir.Value:
    return x


legacy("assign share_data conj")


@rule("cast")
def cast(g: Emitter, x: ir.Value, *, dtype: str | int) -> ir.Value:
    return g.cast(x, paddle_dtype(dtype))


legacy("cast", out_dtype="dtype", in_dtype=None)


@rule("shape", "shape64")
def shape_of(g: Emitter, x: ir.Value) -> ir.Value:
    return g.cast(g.op("Shape", x), I64 if g.operation.type == "shape64" else I32)


legacy("shape", "Input")


@rule("numel")
def element_count(g: Emitter, x: ir.Value) -> ir.Value:
    return g.with_declared_rank(g.op("Size", x))


@rule("is_empty")
def is_empty(g: Emitter, x: ir.Value) -> ir.Value:
    return g.op("Equal", element_count(g, x), 0)


legacy("size", "Input", to="numel")
legacy("is_empty")


@rule("assign_value")
def literal(
    g: Emitter,
    _: ir.Value | None = None,
    *,
    shape: Sequence[int],
    dtype: str | int,
    values: Any = (),
) -> ir.Value:
    return g.const(np.reshape(values, shape), paddle_dtype(dtype))


_TYPED_VALUES = [f"{kind}_values" for kind in ("bool", "fp32", "fp64", "int32", "int64")]
legacy("assign_value", "", **dict.fromkeys(_TYPED_VALUES, "values"))


@rule("empty", "empty_like")
def unset(g: Emitter, x: Any, *, dtype: str | int | None = None) -> ir.Value:
    if g.operation.type == "empty":
        return filled(g, x, g.const(0, paddle_dtype(dtype, F32)))
    return full_like(g, x, 0, dtype=dtype)


legacy("fill_zeros_like", to="empty_like")
legacy("empty", "ShapeTensor|ShapeTensorList*|@shape")


@rule("full_batch_size_like")
def full_like_batch(
    g: Emitter,
    x: ir.Value,
    *,
    shape: Sequence[int],
    value: float,
    dtype: str | int,
    input_dim_idx: int,
    output_dim_idx: int,
    str_value: str = "",
) -> ir.Value:
    sizes = [g.size(x, input_dim_idx) if i == output_dim_idx else n for i, n in enumerate(shape)]
    return full_with_tensor(g, value, sizes, dtype=dtype, str_value=str_value)


legacy("fill_constant_batch_size_like", "Input", to="full_batch_size_like")


@rule("arange", "range_v2")
def arange(g: Emitter, *bounds: ir.Value, dtype: str | int | None = None) -> ir.Value:
    """For an integer result the bounds are truncated first. `range_v2` includes its end."""
    element = paddle_dtype(dtype, values.dtype(bounds[0]))
    exact = I64 if element.kind in "iu" else F64
    start, end, step = (g.scalar(bound, exact) for bound in bounds)
    if g.operation.type == "range_v2":
        count = g.op("Add", g.cast(g.op("Div", g.op("Sub", end, start), step), I64), 1)
        offsets = g.op("Mul", g.cast(g.range(count), exact), step)
        return g.cast(g.op("Add", start, offsets), element)
    first, last, stride = map(values.scalar, (start, end, step))
    if (declared := g.declared()) and first is not None and last is not None and stride:
        g.trusts_sizes &= declared.shape[0] in (-1, max(math.ceil((last - first) / stride), 0))
    return g.cast(g.op("Range", start, end, step), element)


legacy("range", "Start End Step", to="arange")


@rule("linspace")
def linspace(
    g: Emitter, start: ir.Value, stop: ir.Value, count: ir.Value, *, dtype: str | int
) -> ir.Value:
    first, last, number = (g.scalar(given, F64) for given in (start, stop, count))
    step = g.op("Div", g.op("Sub", last, first), g.op("Max", g.op("Sub", number, 1), 1))
    offsets = g.op("Mul", g.cast(g.range(count), F64), step)
    return g.cast(g.op("Add", first, offsets), paddle_dtype(dtype))


@rule("logspace")
def logspace(
    g: Emitter,
    start: ir.Value,
    stop: ir.Value,
    count: ir.Value,
    base: ir.Value,
    *,
    dtype: str | int,
) -> ir.Value:
    exponents = linspace(g, start, stop, count, dtype="float64")
    return g.cast(g.op("Pow", g.scalar(base, F64), exponents), paddle_dtype(dtype))


legacy("linspace", "Start Stop Num")
legacy("logspace", "Start Stop Num Base")


@rule("tril_indices")
def lower_places(g: Emitter, *, rows: int, cols: int, offset: int, dtype: str | int) -> ir.Value:
    return g.const(np.tril_indices(rows, offset, cols), paddle_dtype(dtype))


@rule("triu_indices")
def upper_places(g: Emitter, *, row: int, col: int, offset: int, dtype: str | int) -> ir.Value:
    return g.const(np.triu_indices(row, offset, col), paddle_dtype(dtype))


legacy("tril_indices triu_indices", "", "out")


@rule("eye")
def eye(g: Emitter, rows: Number, columns: Number, *, dtype: str | int) -> ir.Value:
    across = g.range(rows if g.known(g.scalar(columns, I64)) == [-1] else columns)
    return g.cast(g.op("Equal", g.unsqueeze(g.range(rows), [1]), across), paddle_dtype(dtype))


legacy("eye", "@num_rows @num_columns")


@rule("one_hot")
def one_hot(g: Emitter, x: ir.Value, classes: Number) -> ir.Value:
    return g.cast(g.op("Equal", g.unsqueeze(g.cast(x, I64), [-1]), g.range(classes)), F32)


legacy("one_hot_v2", "X depth_tensor|@depth", to="one_hot", dtype=None, allow_out_of_range=None)


@rule("sequence_mask")
def sequence_mask(g: Emitter, x: ir.Value, longest: Number, *, out_dtype: str | int) -> ir.Value:
    if g.known(g.scalar(longest, I64)) == [-1]:
        longest = g.op("ReduceMax", x)
    mask = g.op("Less", g.range(longest), g.unsqueeze(g.cast(x, I64), [-1]))
    return g.cast(mask, paddle_dtype(out_dtype))


legacy("sequence_mask", "X MaxLenTensor|@maxlen", "Y")
