"""Fake quantisation, as quantisation-aware training and PaddleSlim leave it in a model.

A scale is the largest magnitude, not the step. Quantised values stay in a float dtype.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule

_TIES_TO_EVEN = 0


def _along(g: Emitter, scale: ir.Value, x: ir.Value, axis: int) -> ir.Value:
    """A negative axis means one scale for the tensor."""
    return g.reshape(scale, [] if axis < 0 else [-1] + [1] * (rank(x) - 1 - axis))


def _quantized(
    g: Emitter, x: ir.Value, scale: ir.Value, low: int, high: int, round_type: int
) -> ir.Value:
    is_zero = g.op("LessOrEqual", scale, 1e-30)
    inverse = g.op("Reciprocal", g.op("Where", is_zero, g.op("Add", scale, 1e-6), scale))
    y = g.op("Mul", x, g.op("Mul", inverse, high))
    if round_type == _TIES_TO_EVEN:
        return g.op("Clip", g.op("Round", y), low, high)
    size = g.op("Min", g.op("Floor", g.op("Add", g.op("Abs", y), 0.5)), high)
    return g.op("Mul", g.op("Sign", y), size)


@rule(
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_range_abs_max",
)
def fake_quantize(
    g: Emitter,
    x: ir.Value,
    scale: ir.Value | None = None,
    *statistics: ir.Value | None,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int = 0,
    moving_rate: float = 0.9,
    window_size: int = 0,
) -> tuple[ir.Value, ir.Value]:
    axis = quant_axis if "channel_wise" in g.operation.type else -1
    if scale is None:
        others = [other for other in range(rank(x)) if other != axis]
        scale = g.op("ReduceMax", g.op("Abs", x), others, keepdims=0, noop_with_empty_axes=1)
    high, shaped = 2 ** (min(bit_length, 32) - 1) - 1, _along(g, scale, x, axis)
    y = _quantized(g, x, shaped, -high - 1, high, round_type)
    if "dequantize" in g.operation.type:
        y = g.op("Div", g.op("Mul", y, shaped), high)
    return y, g.reshape(scale, [-1])


legacy("fake_quantize_dequantize_abs_max fake_quantize_abs_max", "X", "Out OutScale")
legacy("fake_channel_wise_quantize_dequantize_abs_max", "X", "Out OutScale")
legacy("fake_channel_wise_quantize_abs_max", "X InScale", "Out OutScale")
legacy("fake_quantize_dequantize_moving_average_abs_max", "X InScale -InAccum -InState")
legacy("fake_quantize_moving_average_abs_max", "X InScale -InAccum -InState", "Out OutScale")
legacy("fake_quantize_range_abs_max", "X InScale -Iter", "Out OutScale")


@rule("fake_dequantize_max_abs")
def fake_dequantize(g: Emitter, x: ir.Value, scale: ir.Value, *, max_range: float) -> ir.Value:
    return g.op("Div", g.op("Mul", x, g.reshape(scale, [])), max_range)


@rule("fake_channel_wise_dequantize_max_abs")
def fake_dequantize_channels(
    g: Emitter,
    x: ir.Value,
    scales: Sequence[ir.Value],
    *,
    quant_bits: Sequence[int],
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> ir.Value:
    """Two scales undo a product: the weight's by channel, then the activation's."""
    axes = (quant_axis,) if len(scales) == 1 else (x_num_col_dims, -1)
    y = x
    for scale, bits, axis in zip(scales, quant_bits, axes, strict=False):
        y = g.op("Mul", y, g.op("Div", _along(g, scale, x, axis), 2 ** (min(bits, 32) - 1) - 1))
    return y


legacy("fake_dequantize_max_abs", "X Scale")
legacy("fake_channel_wise_dequantize_max_abs", "X Scales*")


@rule("quantize_linear", "dequantize_linear")
def quantize_linear(
    g: Emitter,
    x: ir.Value,
    scale: ir.Value,
    *unused: ir.Value | None,  # Paddle's kernels ignore the zero point too
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = _TIES_TO_EVEN,
    only_observer: bool = False,
    moving_rate: float = 0.9,
) -> ir.Value:
    if only_observer:
        return x
    high, scale = qmax or 2 ** (min(bit_length, 32) - 1) - 1, _along(g, scale, x, quant_axis)
    if high in (448, 57344):
        raise Refusal("it quantises to float8", "Quantise the model to integers.")
    if g.operation.type == "quantize_linear":
        return _quantized(g, x, scale, -high - 1 if qmin is None else qmin, high, round_type)
    return g.op("Mul", g.cast(x, values.dtype(scale)), g.op("Div", scale, high))


legacy("quantize_linear dequantize_linear", "X Scale ZeroPoint -InAccum -InState", "Y")


@rule("moving_average_abs_max_scale")
def observe(g: Emitter, x: ir.Value, *statistics: ir.Value | None, moving_rate: float) -> ir.Value:
    return x


legacy("moving_average_abs_max_scale", "X -InAccum -InState")
