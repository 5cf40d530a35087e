"""Matrix products and convolutions of 8-bit operands.

PopART has them only for floats. They are cut into pieces whose sums float32 holds exactly, and
the pieces are added as int32.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I8, I32, U8
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dims, dtype, is_constant, nbytes, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.idioms.small_weights import (
    PIECE_BYTES,
    is_small_weight,
    with_folding_barrier,
)
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.convolution import add_bias, conv, per_channel
from ipu_bridge.lowering.rules.matmul import matmul
from ipu_bridge.lowering.rules.quantization import is_zero
from ipu_bridge.lowering.rules.windows import Ints

_EXACT_TERMS = 256  # this many products of two bytes add up to less than 2**24


@rule("MatMulInteger")
def matmul_integer(
    g: Context,
    a: ir.Value,
    b: ir.Value,
    a_zero: ir.Value | None = None,
    b_zero: ir.Value | None = None,
) -> ir.Value:
    with g.full_precision():
        left = _centred(g, a, a_zero and _per_row(g, a_zero, a))
        inner = -min(rank(b), 2)
        if dims(a)[-1] != dims(b)[inner]:
            raise Refusal(f"operands of shapes {dims(a)} and {dims(b)} cannot be multiplied")
        is_large = is_small_weight(b) and nbytes(b) * F32.itemsize > PIECE_BYTES
        whole, products = None if is_large else _centred(g, b, b_zero), []
        for piece in _pieces(dims(a)[-1], _EXACT_TERMS):
            if whole is None:
                right = _centred(g, g.slice(b, {inner: piece}), b_zero)
            else:
                right = g.slice(whole, {inner: piece})
            products.append(matmul(g, g.slice(left, {-1: piece}), right))
        total = _total(g, products)
    is_fixed = b_zero is None or is_constant(b_zero)
    if is_fixed and is_small_weight(b) and rank(b) == 2 <= rank(a) and not is_constant(total):
        zero = None if b_zero is None or is_zero(b_zero) else _real(g, b_zero)
        marks.INTEGER_PRODUCT.set(total, (left, b, zero))
    return total


@rule("ConvInteger")
def conv_integer(
    g: Context,
    x: ir.Value,
    weight: ir.Value,
    x_zero: ir.Value | None = None,
    weight_zero: ir.Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    attrs: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "group": group}
    attrs |= {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    (batch, channels, *sizes), (_, depth, *kernel) = dims(x), dims(weight)
    if channels != group * depth:
        raise Refusal(f"weights of shape {dims(weight)} do not fit {channels} channels")
    taps = np.arange(math.prod(kernel)).reshape(kernel)
    with g.full_precision():
        # Padding comes after this subtraction, so it stands for the zero point.
        grouped = g.reshape(_centred(g, x, x_zero), [batch, group, depth, *sizes])
        filters = _centred(g, weight, weight_zero and per_channel(g, weight_zero, rank(x) - 1))
        products = []
        for piece in _pieces(depth, max(_EXACT_TERMS // taps.size, 1)):
            some = g.slice(filters, {1: piece})
            planes = g.reshape(g.slice(grouped, {2: piece}), [batch, group * dims(some)[1], *sizes])
            for part in range(-(-taps.size // _EXACT_TERMS)):
                mask = (taps // _EXACT_TERMS == part).astype(F32)
                products.append(conv(g, planes, some if mask.all() else g.mul(some, mask), **attrs))
        return _total(g, products)


@rule("QLinearMatMul")
def quantized_matmul(g: Context, *operands: ir.Value) -> ir.Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    total = matmul_integer(g, a, b, a_zero, b_zero)
    if min(rank(a), rank(b)) == 1 and any(math.prod(dims(s)) > 1 for s in (a_scale, b_scale)):
        raise Refusal("it scales by row or column, but one of its operands is a vector")
    y_scale, y_zero = _per_row(g, y_scale, total), _per_row(g, y_zero, total)
    return requantized(g, total, _per_row(g, a_scale, a), b_scale, y_scale, y_zero)


@rule("QLinearConv")
def quantized_conv(
    g: Context,
    *operands: ir.Value,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, y_scale, y_zero, *bias = operands
    attrs: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "group": group}
    attrs |= {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    total = conv_integer(g, x, weight, x_zero, weight_zero, **attrs)
    total = add_bias(g, total, bias[0] if bias else None)
    weight_scale = per_channel(g, weight_scale, rank(x) - 2)
    return requantized(g, total, x_scale, weight_scale, y_scale, y_zero)


def _centred(g: Context, x: ir.Value, zero: ir.Value | None) -> ir.Value:
    _need_bytes(x)
    levels = g.cast(with_folding_barrier(g, x), F32)
    return levels if zero is None or is_zero(zero) else g.sub(levels, _real(g, zero))


def requantized(g: Context, total: ir.Value, *parameters: ir.Value) -> ir.Value:
    """Scale an integer sum of products to the quantised result.

    `parameters` are the scales of both operands and of the result, then its zero point.
    """
    _need_bytes(parameters[-1])
    target = dtype(parameters[-1])
    with g.full_precision():
        first, second, step, zero = (_real(g, parameter) for parameter in parameters)
        scaled = g.mul(g.cast(total, F32), g.div(g.mul(first, second), step))
        levels = g.add(g.op("NearbyInt", scaled), zero)
        return g.cast(g.op("Clip", levels, np.iinfo(target).min, np.iinfo(target).max), target)


def _need_bytes(x: ir.Value) -> None:
    if dtype(x) not in (I8, U8):
        raise Unsupported(f"it works on {dtype(x)}, but only int8 and uint8 are supported")


def _real(g: Context, parameter: ir.Value) -> ir.Value:
    return g.cast(g.reshape(parameter, ()) if math.prod(dims(parameter)) == 1 else parameter, F32)


def _per_row(g: Context, parameter: ir.Value, x: ir.Value) -> ir.Value:
    return g.unsqueeze(parameter, [1]) if rank(parameter) == 1 < rank(x) else parameter


def _pieces(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, max(length, 1), size)]


def _total(g: Context, products: list[ir.Value]) -> ir.Value:
    return functools.reduce(g.add, [g.cast(product, I32) for product in products])
