"""Operators whose operands and results are 8-bit. Most are computed as floats in between."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.idioms.small_weights import with_folding_barrier
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.integer_layers import matmul_integer, requantized
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN
from ipu_bridge.lowering.rules.pooling import average_pool
from ipu_bridge.lowering.rules.quantization import dequantize, quantize
from ipu_bridge.lowering.rules.softmax import softmax_along
from ipu_bridge.lowering.rules.windows import Ints

# These had 16-bit and 4-bit levels before ONNX's did, and otherwise mean the same.
rule("QuantizeLinear", domain=DOMAIN)(quantize)
rule("DequantizeLinear", domain=DOMAIN)(dequantize)


@rule("QLinearAdd", domain=DOMAIN)
def add(
    g: Context,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: ir.Value | None,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value | None,
    y_scale: ir.Value,
    y_zero: ir.Value | None = None,
) -> ir.Value:
    """The steps are in ONNX Runtime's order, because calibrated scales put many sums on a tie."""

    def number(parameter: ir.Value | None) -> ir.Value:
        return g.cast(g.reshape(parameter, ()), F32) if parameter else g.const(0, F32)

    def levels(x: ir.Value) -> ir.Value:
        return g.cast(with_folding_barrier(g, x), F32)

    with g.full_precision():
        a_ratio, b_ratio = (g.div(number(s), number(y_scale)) for s in (a_scale, b_scale))
        zeros = g.add(g.mul(a_ratio, number(a_zero)), g.mul(b_ratio, number(b_zero)))
        rest = g.add(g.mul(levels(b), b_ratio), g.sub(number(y_zero), zeros))
        total = g.add(g.mul(levels(a), a_ratio), rest)
    return _quantized_like(g, total, a, g.const(1, F32), None)


@rule("QLinearMul", domain=DOMAIN)
def multiply(
    g: Context,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: ir.Value | None,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value | None,
    y_scale: ir.Value,
    y_zero: ir.Value | None = None,
) -> ir.Value:
    y = g.mul(dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero))
    return _quantized_like(g, y, a, y_scale, y_zero)


@rule("QLinearSigmoid", domain=DOMAIN)
def sigmoid(
    g: Context,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value | None,
    y_scale: ir.Value,
    y_zero: ir.Value | None = None,
) -> ir.Value:
    y = g.op("Sigmoid", dequantize(g, x, x_scale, x_zero))
    return _quantized_like(g, y, x, y_scale, y_zero)


@rule("QLinearLeakyRelu", domain=DOMAIN)
def leaky_relu(
    g: Context,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value | None,
    y_scale: ir.Value,
    y_zero: ir.Value | None = None,
    *,
    alpha: float = 0.01,
) -> ir.Value:
    y = g.op("LeakyRelu", dequantize(g, x, x_scale, x_zero), alpha=alpha)
    return _quantized_like(g, y, x, y_scale, y_zero)


@rule("QLinearSoftmax", domain=DOMAIN)
def softmax(
    g: Context,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value | None,  # a shift changes no softmax
    y_scale: ir.Value,
    y_zero: ir.Value,
    *,
    opset: int,
    axis: int = -1,
) -> ir.Value:
    axis, real = wrap_axis(axis, rank(x)), dequantize(g, x, x_scale)
    if opset < 13:  # the axes from `axis` on count as one
        real = g.reshape(real, [*dims(x)[:axis], math.prod(dims(x)[axis:])])
    y = g.reshape(softmax_along(g, "Softmax", real, axis), dims(x))
    with g.full_precision():
        # ONNX Runtime rounds the number of levels in a probability of one down.
        levels = g.mul(y, g.op("Floor", g.div(1, y_scale)))
    return quantize(g, levels, g.const(1, F32), y_zero)


@rule("QLinearGlobalAveragePool", domain=DOMAIN)
def global_average_pool(
    g: Context,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value,
    y_scale: ir.Value,
    y_zero: ir.Value,
    *,
    channels_last: int = 0,
) -> ir.Value:
    channels = -1 if channels_last else 1
    y = g.op("GlobalAveragePool", g.move_axis(dequantize(g, x, x_scale, x_zero), channels, 1))
    return quantize(g, g.move_axis(y, 1, channels), y_scale, y_zero)


@rule("QLinearAveragePool", domain=DOMAIN)
def windowed_average_pool(
    g: Context,
    x: ir.Value,
    x_scale: ir.Value,
    x_zero: ir.Value | None,
    y_scale: ir.Value,
    y_zero: ir.Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    if ceil_mode and count_include_pad:
        raise Unsupported("with ceil_mode and count_include_pad, its divisor is not AveragePool's")
    channels = -1 if channels_last else 1
    y = average_pool(
        g,
        g.move_axis(dequantize(g, x, x_scale, x_zero), channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _quantized_like(g, g.move_axis(y, 1, channels), x, y_scale, y_zero)


@rule("QLinearConcat", domain=DOMAIN)
def concat(
    g: Context, y_scale: ir.Value, y_zero: ir.Value, *operands: ir.Value, axis: int
) -> ir.Value:
    if not operands or len(operands) % 3:
        raise Refusal("each of its parts needs a scale and a zero point")
    parts = [dequantize(g, *operands[first : first + 3]) for first in range(0, len(operands), 3)]
    return quantize(g, g.concat(parts, axis), y_scale, y_zero)


@rule("QLinearWhere", domain=DOMAIN)
def where(
    g: Context,
    condition: ir.Value,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: ir.Value,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value,
    y_scale: ir.Value,
    y_zero: ir.Value,
) -> ir.Value:
    y = g.where(condition, dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero))
    return quantize(g, y, y_scale, y_zero)


@rule("QGemm", domain=DOMAIN)
def gemm(
    g: Context,
    a: ir.Value,
    a_scale: ir.Value,
    a_zero: ir.Value,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value,
    c: ir.Value | None = None,
    y_scale: ir.Value | None = None,
    y_zero: ir.Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> ir.Value:
    """Without a scale of its own, the result is a float."""
    if (y_scale is None) != (y_zero is None):
        raise Refusal("it needs y_scale and y_zero_point together")
    a = g.transpose(a, [1, 0]) if transA else a
    b = g.transpose(b, [1, 0]) if transB else b
    total = matmul_integer(g, a, b, a_zero, b_zero)
    total = total if c is None else g.add(total, c)
    with g.full_precision():
        a_scale = g.mul(a_scale, alpha)
        if y_scale and y_zero:
            return requantized(g, total, a_scale, b_scale, y_scale, y_zero)
        return g.mul(g.cast(total, F32), g.mul(a_scale, b_scale))


def _quantized_like(
    g: Context, y: ir.Value, operand: ir.Value, scale: ir.Value, zero: ir.Value | None
) -> ir.Value:
    """Quantise a result. Without a zero point, it has the dtype of the operand."""
    return quantize(g, y, scale, zero or g.const(0, dtype(operand)))
