"""Fourier transforms, as products with a constant matrix, and the mel filter bank."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, F64, I32, Array
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.casts import convert
from ipu_bridge.lowering.rules.matmul import matmul

_MAX_LENGTH = 4096  # the matrix grows with its square


@rule("DFT")
def fourier(
    g: Context,
    x: ir.Value,
    length: ir.Value | None = None,
    axis: ir.Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> ir.Value:
    """Before opset 20, the axis is an attribute with another default."""
    default = -2 if g.opset >= 20 else 1
    along = wrap_axis(default if axis is None else g.number(axis, "axis"), rank(x))
    if along == rank(x) - 1:
        raise Refusal("its axis is the last, which holds the real and imaginary parts")
    points = 2 * (dims(x)[along] - 1) if inverse and onesided else dims(x)[along]
    points = points if length is None else g.number(length, "dft_length")
    y = _transform(g, g.move_axis(x, along, -2), points, bool(inverse), bool(onesided))
    return g.move_axis(y, -2, along)


@rule("STFT")
def short_time_fourier(
    g: Context,
    signal: ir.Value,
    step: ir.Value,
    window: ir.Value | None = None,
    length: ir.Value | None = None,
    *,
    onesided: int = 1,
) -> ir.Value:
    if rank(signal) == 2:  # PyTorch exports a real signal without the last axis
        signal = g.unsqueeze(signal, [2])
    _, samples, _ = dims(signal)
    hop = g.number(step, "frame_step")
    points = dims(window)[0] if window else samples
    points = points if length is None else g.number(length, "frame_length")
    if hop < 1 or not 0 < points <= samples:
        raise Refusal(f"frames of {points} samples, {hop} apart, do not fit {samples} samples")
    if window and dims(window) != (points,):
        raise Refusal(f"its window of shape {dims(window)} does not fit frames of {points}")
    starts = range(0, samples - points + 1, hop)
    g.reserve([len(starts), points], I32)
    frames = g.gather(signal, np.add.outer(starts, range(points)).astype(I32), 1)
    with g.full_precision():
        frames = g.mul(frames, g.unsqueeze(window, [1])) if window else frames
    return _transform(g, frames, points, False, bool(onesided))


def _transform(g: Context, x: ir.Value, points: int, inverse: bool, onesided: bool) -> ir.Value:
    """`x` is [..., sample, part], with one part if it is real and two if complex."""
    *batch, given, parts = dims(x)
    if parts not in ((1 + inverse,) if onesided else (1, 2)):
        raise Refusal(
            f"its input's last axis has size {parts}, but must have 1 (real) or 2 (complex); a "
            "one-sided transform takes real input, and its inverse complex"
        )
    if not 0 < points <= _MAX_LENGTH:
        raise Unsupported(
            f"it transforms {points} points, but must have between 1 and {_MAX_LENGTH}",
            "Compute it on the host, or in shorter frames.",
        )
    half = points // 2 + 1
    read = min(given, half if inverse and onesided else points)
    written = half if onesided and not inverse else points
    g.reserve([read, parts, written, 2], F32)
    turns = np.outer(np.arange(read), np.arange(written)) % points
    cos, sin = (table[turns] for table in _unit_circle(points, 1 if inverse else -1))
    matrix = np.stack([np.stack(row, -1) for row in [(cos, sin), (-sin, cos)][:parts]], 1)
    if inverse and onesided:
        # Each bin but the first and the middle one also stands for its conjugate.
        mirrored = 2 * np.arange(read) % points != 0
        matrix = matrix[..., :1] * (1 + mirrored.astype(F32))[:, None, None, None]
    with g.full_precision():  # in float16 the sums overflow, and small bins are rounded away
        rows = g.reshape(g.slice(x, {-2: slice(read)}), [math.prod(batch), read * parts])
        table = g.const(matrix.reshape(read * parts, math.prod(matrix.shape[2:])))
        y = matmul(g, g.cast(rows, F32), table)
        y = g.div(y, points) if inverse else y
        return g.cast(g.reshape(y, [*batch, *matrix.shape[2:]]), dtype(x))


def _unit_circle(points: int, direction: int) -> list[Array]:
    """Cosines and sines, rounded so that those of quarter turns are exact."""
    angles = direction * 2 * np.pi * np.arange(points) / points
    return [function(angles).round(14).astype(F32) for function in (np.cos, np.sin)]


@rule("MelWeightMatrix")
def mel_weight_matrix(g: Context, *settings: ir.Value, output_datatype: int = 1) -> ir.Value:
    names = ["num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"]
    bands, points, rate, *hertz = (g.number(*pair) for pair in zip(settings, names, strict=True))
    bins = points // 2 + 1
    g.reserve([bins, bands], F64)
    # The mel scale is a multiple of this logarithm; the factor cancels.
    low, high = np.log1p(np.array(hertz) / 700)
    spaced = np.linspace(low, high, bands + 2, endpoint=False)
    edges = (points + 1) * 700 * np.expm1(spaced) // rate
    if not 0 <= edges[0] <= edges[-1] <= bins:
        raise Refusal(f"its range of {hertz} Hz does not fit a sample rate of {rate}")
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    offset = np.arange(bins)[:, None] - peak
    width = np.where(offset < 0, peak - left, right - peak)
    triangles = np.maximum(1 - np.abs(offset) / np.maximum(width, 1), 0)
    return g.const(convert(triangles, ir.DataType(output_datatype).numpy(), saturate=False))
