"""Layers with 8-bit weights, inputs that are quantised at run time, and float results."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.lowering.idioms.small_weights import with_folding_barrier
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.integer_layers import matmul_integer
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN
from ipu_bridge.lowering.rules.quantization import (
    dequantize,
    dynamic_quantize,
)
from ipu_bridge.lowering.rules.recurrent import recurrent


@rule("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    g: Context,
    a: ir.Value,
    b: ir.Value,
    a_scale: ir.Value,
    b_scale: ir.Value,
    a_zero: ir.Value | None = None,
    b_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    total = matmul_integer(g, a, b, a_zero, b_zero)
    with g.full_precision():
        step = g.mul(g.cast(a_scale, F32), g.cast(b_scale, F32))
        y = g.mul(g.cast(total, F32), step)
    y = g.cast(y, dtype(a_scale))
    return y if bias is None else g.add(y, bias)


@rule("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    g: Context,
    a: ir.Value,
    b: ir.Value,
    b_scale: ir.Value,
    b_zero: ir.Value | None = None,
    bias: ir.Value | None = None,
) -> ir.Value:
    levels, a_scale, a_zero = dynamic_quantize(g, a)
    return matmul_integer_to_float(g, levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@rule("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    g: Context,
    x: ir.Value,
    weights: ir.Value,
    recurrence: ir.Value,
    bias: ir.Value | None,
    lengths: ir.Value | None,
    hidden: ir.Value | None,
    memory: ir.Value | None,
    peepholes: ir.Value | None,
    weight_scale: ir.Value,
    weight_zero: ir.Value,
    recurrence_scale: ir.Value,
    recurrence_zero: ir.Value,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[ir.Value | None, ...]:
    """The input is rounded to 8 bits as in ONNX Runtime, but the hidden state is not.

    Rounding the state at each step would rule out PopART's LSTM, and only adds noise.
    """
    return recurrent(
        g,
        dequantize(g, *dynamic_quantize(g, x)),
        _lstm_weights(g, weights, weight_scale, weight_zero),
        _lstm_weights(g, recurrence, recurrence_scale, recurrence_zero),
        bias,
        lengths,
        hidden,
        memory,
        peepholes,
        hidden_size=hidden_size,
        direction=direction,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        input_forget=input_forget,
    )


def _lstm_weights(g: Context, levels: ir.Value, scale: ir.Value, zero: ir.Value) -> ir.Value:
    """Floats in ONNX's layout. There is a scale for each direction, or for each of its columns."""
    levels = with_folding_barrier(g, g.transpose(levels, [0, 2, 1]))
    shape = [dims(levels)[0], -1, 1]
    with g.full_precision():
        centred = g.sub(g.cast(levels, F32), g.reshape(g.cast(zero, F32), shape))
        return g.mul(centred, g.reshape(scale, shape))
