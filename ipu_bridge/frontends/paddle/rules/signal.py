"""Frames of a signal, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect.values import dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.complex_values import Complex, as_complex, complex_rule
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.full_precision import full_precision
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.complex_numbers import Tensor, from_last_axis, to_last_axis

# A forward transform of n points is divided by n to this power, and an inverse one by the rest.
_FORWARD_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}


@rule("frame")
def frame(g: Emitter, x: ir.Value, *, frame_length: int, hop_length: int, axis: int) -> ir.Value:
    """The result is [frame, sample, ...] along axis 0, and [..., sample, frame] along axis -1."""
    _check_hop(hop_length, axis)
    # A signal that is too short gets one frame, which then fails to be read.
    last_start = g.op("Max", g.op("Sub", g.size(x, axis), frame_length), 0)
    starts = g.op("Range", np.int64(0), g.scalar(g.op("Add", last_start, 1), I64), hop_length)
    places = g.op("Add", g.unsqueeze(starts, [1]), g.range(frame_length))
    frames = g.op("Gather", x, places, axis=axis)
    return frames if axis == 0 else g.transpose(frames, [*range(rank(x) - 1), -1, -2])


@rule("overlap_add")
def overlap_add(g: Emitter, x: ir.Value, *, hop_length: int, axis: int) -> ir.Value:
    """Frames are cut into pieces of one hop, and the rows of pieces are skewed and summed.

    The skew needs no scatter: rows that are read back one shorter each start one place later.
    """
    _check_hop(hop_length, axis)
    outer = rank(x) - 2
    kept = [0] * outer
    if axis == 0:
        x = g.transpose(x, [*range(2, rank(x)), 1, 0])
    length, frames = g.size(x, -2), g.size(x, -1)
    pieces = g.op("Div", g.op("Add", length, hop_length - 1), hop_length)
    hops = g.op("Sub", g.op("Add", frames, pieces), 1)

    missing = g.op("Sub", g.op("Mul", pieces, hop_length), length)
    y = g.reshape(_padded_at_end(g, x, missing, -2), [*kept, pieces, hop_length, frames])
    y = g.transpose(y, [*range(outer), -3, -1, -2])
    y = g.reshape(_padded_at_end(g, y, pieces, -2), [*kept, -1, hop_length])
    y = g.op("Slice", y, [0], g.op("Mul", pieces, hops), [-2])
    y = g.op("ReduceSum", g.reshape(y, [*kept, pieces, -1]), [-2], keepdims=0)

    samples = g.op("Add", g.op("Mul", g.op("Sub", frames, 1), hop_length), length)
    y = g.op("Slice", y, [0], samples, [-1])
    return g.transpose(y, [-1, *range(outer)]) if axis == 0 else y


legacy("frame overlap_add")


def _check_hop(hop_length: int, axis: int) -> None:
    if hop_length < 1 or axis not in (0, -1):
        raise Refusal(f"hop_length={hop_length} must be positive, and axis={axis} 0 or -1")


def _padded_at_end(g: Emitter, x: ir.Value, count: ir.Value, axis: int) -> ir.Value:
    return g.op("Pad", x, g.vector([0, count]), None, [axis])


@rule("fft_r2c")
@complex_rule("fft_r2c")
@full_precision
def real_to_complex(
    g: Emitter,
    x: ir.Value,
    *,
    axes: Sequence[int],
    normalization: str,
    forward: bool,
    onesided: bool,
) -> Complex:
    """The inverse transform of a real signal is the conjugate of its forward one."""
    *others, last = (axis % rank(x) for axis in axes)
    y = g.op("DFT", g.unsqueeze(x, [-1]), None, np.int64(last), onesided=int(onesided))
    y = _transformed(g, y, others, inverse=False)
    z = from_last_axis(g, _scaled(g, y, _sizes(g, x, axes), -_power(normalization, forward)))
    return z if forward else Complex(z.real, g.op("Neg", z.imag))


@rule("fft_c2c")
@complex_rule("fft_c2c")
@full_precision
def complex_to_complex(
    g: Emitter, x: Tensor, *, axes: Sequence[int], normalization: str, forward: bool
) -> Complex:
    z = as_complex(g, x)
    y = _transformed(g, to_last_axis(g, z), [axis % rank(z.real) for axis in axes], not forward)
    already_divided = 0 if forward else 1
    power = already_divided - _power(normalization, forward)
    return from_last_axis(g, _scaled(g, y, _sizes(g, z.real, axes), power))


@rule("fft_c2r")
@complex_rule("fft_c2r")
@full_precision
def complex_to_real(
    g: Emitter,
    x: Tensor,
    *,
    axes: Sequence[int],
    normalization: str,
    forward: bool,
    last_dim_size: int = 0,
) -> ir.Value:
    """The forward transform of half a spectrum is the inverse one of its conjugate."""
    z = as_complex(g, x)
    *others, last = (axis % rank(z.real) for axis in axes)
    if last_dim_size:
        points = g.vector(last_dim_size)
    else:
        points = g.op("Mul", g.op("Sub", g.size(z.real, last), 1), 2)
    y = to_last_axis(g, Complex(z.real, g.op("Neg", z.imag)) if forward else z)
    y = _transformed(g, y, others, inverse=True)
    y = g.op("DFT", y, g.scalar(points, I64), np.int64(last), inverse=1, onesided=1)
    sizes = [*_sizes(g, z.real, others), points]
    return _scaled(g, g.op("Squeeze", y, [-1]), sizes, 1 - _power(normalization, forward))


legacy("fft_r2c fft_c2c fft_c2r")


def _transformed(g: Emitter, x: ir.Value, axes: Sequence[int], inverse: bool) -> ir.Value:
    """The last axis of `x` holds the parts. An inverse transform divides by its length."""
    for axis in axes:
        x = g.op("DFT", x, None, np.int64(axis), inverse=int(inverse))
    return x


def _power(normalization: str, forward: bool) -> float:
    power = _FORWARD_POWERS[normalization]
    return power if forward else 1 - power


def _sizes(g: Emitter, x: ir.Value, axes: Sequence[int]) -> list[ir.Value]:
    return [g.size(x, axis) for axis in axes]


def _scaled(g: Emitter, x: ir.Value, sizes: Sequence[ir.Value], power: float) -> ir.Value:
    if not power:
        return x
    points = g.cast(g.op("ReduceProd", g.vector(sizes), keepdims=0), dtype(x))
    return g.op("Mul", x, g.op("Pow", points, power))
