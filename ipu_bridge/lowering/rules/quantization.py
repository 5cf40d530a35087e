"""Linear quantisation and its inverse."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BF16, F32, I8, I32, U8, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import constant, dims, dtype, is_constant, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.idioms.small_weights import (
    expanded,
    expanded_in_blocks,
    is_small_weight,
)
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.casts import COMPUTABLE, cast, convert, no_such_dtype


@rule("QuantizeLinear")
def quantize(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> ir.Value:
    target = dtype(zero_point) if zero_point else _named(output_dtype, U8)
    if target not in COMPUTABLE and constant(x) is None:
        raise no_such_dtype(target)
    with g.full_precision():
        real = _named(precision, dtype(scale) if dtype(scale).kind == "f" else F32)
        step = _spread(g, _as(g, scale, real), x, axis, block_size)
        levels = g.cast(g.div(g.cast(x, real), step), F32)
        if _is_integer(target):
            levels = g.op("NearbyInt", levels)
        if zero_point and not is_zero(zero_point):
            levels = g.add(levels, _spread(g, _as(g, zero_point, F32), x, axis, block_size))
        if _is_integer(target):
            limits = ml_dtypes.iinfo(target)  # type: ignore[no-untyped-call]
            levels = g.op("Clip", levels, int(limits.min), int(limits.max))
        if target in COMPUTABLE:
            return g.cast(levels, target)
        return g.const(convert(g.array(levels, "result"), target, saturate=bool(saturate)))


@rule("DequantizeLinear")
def dequantize(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> ir.Value:
    bits = 8
    if dtype(x) not in COMPUTABLE and _is_integer(dtype(x)):
        limits = ml_dtypes.iinfo(dtype(x))  # type: ignore[no-untyped-call]
        x, bits = _as(g, x, I8 if limits.min < 0 else U8), limits.bits
    elif dtype(x) not in COMPUTABLE:
        x = _as(g, x, F32)
    real = _named(output_dtype, dtype(scale) if dtype(scale).kind == "f" else F32)
    return g.cast(dequantized(g, x, scale, zero_point, axis, block_size, bits), real)


def dequantized(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    axis: int,
    block_size: int,
    bits: int,
) -> ir.Value:
    """The result is float32. Bytes use only `bits` bits."""
    if is_small_weight(x) and dtype(x) in (I8, U8):
        return _dequantized_weight(g, x, scale, zero_point, axis, block_size, bits)
    shape = dims(x)
    if block_size and rank(x) == rank(scale):
        # Whole blocks get an axis of their own, which spares a scale for every element.
        along = wrap_axis(axis, rank(x))
        if shape[along] == dims(scale)[along] * block_size:
            x = g.reshape(x, (*shape[:along], dims(scale)[along], block_size, *shape[along + 1 :]))

    def spread(parameter: ir.Value) -> ir.Value:
        parameter = _as(g, parameter, F32)
        if dims(x) != shape and rank(parameter) == len(shape):
            return g.unsqueeze(parameter, [wrap_axis(axis, len(shape)) + 1])
        return _spread(g, parameter, x, axis, block_size)

    # Levels beyond 2048, and scales near zero, do not survive half precision.
    with g.full_precision():
        levels = g.cast(x, F32)
        if zero_point and not is_zero(zero_point):
            levels = g.sub(levels, spread(zero_point))
        return g.reshape(g.mul(levels, spread(scale)), shape)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(g: Context, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    if 0 in dims(x):
        return g.cast(x, U8), g.const(1, F32), g.const(0, U8)
    with g.full_precision():
        low = g.op("Min", g.reduce("ReduceMin", x, range(rank(x))), 0)
        high = g.op("Max", g.reduce("ReduceMax", x, range(rank(x))), 0)
        scale = g.where(g.op("Equal", low, high), 1, g.div(g.sub(high, low), 255))
        zero_point = g.op("NearbyInt", g.op("Clip", g.div(g.op("Neg", low), scale), 0, 255))
        levels = g.add(g.op("NearbyInt", g.div(x, scale)), zero_point)
        return _as_bytes(g, g.op("Clip", levels, 0, 255)), scale, _as_bytes(g, zero_point)


def _as_bytes(g: Context, levels: ir.Value) -> ir.Value:
    result = g.cast(levels, U8)
    if not is_constant(result):
        marks.FLOAT_LEVELS.set(result, levels)
    return result


def _dequantized_weight(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    axis: int,
    block_size: int,
    bits: int,
) -> ir.Value:
    scale = _as(g, scale, F32)
    zero = None if zero_point is None or is_zero(zero_point) else _as(g, zero_point, F32)
    if zero and math.prod(dims(zero)) == 1:
        zero = g.reshape(zero, ())
    if block_size > 0 and math.prod(dims(scale)) > 1:
        along = wrap_axis(axis, rank(x))
        blocks = (*dims(x)[:along], -(-dims(x)[along] // block_size), *dims(x)[along + 1 :])
        if dims(scale) == blocks and (zero is None or dims(zero) in (blocks, ())):
            size = min(block_size, dims(x)[along])
            return expanded_in_blocks(g, x, scale, zero, along, size, bits)
    zero = zero and _spread(g, zero, x, axis, block_size)
    return expanded(g, x, _spread(g, scale, x, axis, block_size), zero, bits)


def _spread(g: Context, parameter: ir.Value, x: ir.Value, axis: int, block_size: int) -> ir.Value:
    """A scale or zero point in a shape that broadcasts against `x`."""
    if math.prod(dims(parameter)) == 1:
        return g.reshape(parameter, ())
    axis = wrap_axis(axis, rank(x))
    length = dims(x)[axis]
    if not block_size and dims(parameter) == (length,):
        return g.reshape(parameter, (length, *[1] * (rank(x) - axis - 1)))
    if block_size > 0:
        blocks = -(-length // block_size)
        if dims(parameter) == (*dims(x)[:axis], blocks, *dims(x)[axis + 1 :]):
            return g.gather(parameter, np.arange(length, dtype=I32) // block_size, axis)
    raise Refusal(f"its parameters of shape {dims(parameter)} do not fit axis {axis} of {dims(x)}")


def _as(g: Context, x: ir.Value, element: DType) -> ir.Value:
    return cast(g, x, to=ir.DataType.from_numpy(element))


def _named(code: int, default: DType) -> DType:
    element = ir.DataType(code).numpy() if code else default
    return F32 if element == BF16 else element


def _is_integer(element: DType) -> bool:
    return "int" in element.name


def is_zero(value: ir.Value) -> bool:
    data = constant(value)
    return data is not None and not data.astype(F32).any()
