"""Pools. The dialect's own have no dilation, count no padding, and return no positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, I64, Array
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.reductions import length
from ipu_bridge.lowering.rules.windows import (
    Ints,
    Window,
    declared_windows,
    sliding_windows,
    window_attributes,
)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: Context, x: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, x)


@rule("GlobalLpPool")
def global_lp_pool(g: Context, x: ir.Value, *, p: int = 2) -> ir.Value:
    return _norm(g, x, p, lambda v: g.reduce("ReduceSum", v, range(2, rank(x)), keepdims=True))


@rule("MaxPool")
def max_pool(
    g: Context,
    x: ir.Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> ir.Value | tuple[ir.Value, ir.Value]:
    sizes = dims(x)[2:]
    windows = sliding_windows(
        sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, is_pool=True
    )
    _need_elements(windows)
    if _is_native(windows):
        y = g.op("MaxPool", x, **window_attributes(windows))
    else:
        y = x
        for axis, w in enumerate(windows, 2):
            y = g.reduce("ReduceMax", g.gather(y, _inner_positions(g, w), axis), [axis + 1])
    return (y, _max_positions(g, x, windows, storage_order)) if g.wants(1) else y


@rule("AveragePool")
def average_pool(
    g: Context,
    x: ir.Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    sizes = dims(x)[2:]
    windows = sliding_windows(
        sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, is_pool=True
    )
    if not count_include_pad:
        _need_elements(windows)
    elif any(w.extent > w.kernel > w.coverage(with_padding=True).min() for w in windows):
        # Only dilated windows are in doubt: otherwise exporters agree with ONNX Runtime.
        raise Unsupported(
            "a dilated window reaches past the padding, and ONNX's reference counts that part "
            "in the average where ONNX Runtime does not",
            "Replace ceil_mode by explicit pads, or set count_include_pad=0.",
        )
    return _divided_sums(g, x, windows, [w.coverage(bool(count_include_pad)) for w in windows])


@rule("LpPool")
def lp_pool(
    g: Context,
    x: ir.Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    sizes = dims(x)[2:]
    windows = sliding_windows(
        sizes, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, is_pool=True
    )
    return _norm(g, x, p, lambda v: _divided_sums(g, v, windows, [np.ones(1)] * len(windows)))


@rule("MaxUnpool")
def max_unpool(
    g: Context,
    x: ir.Value,
    indices: ir.Value,
    output_shape: ir.Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    windows = declared_windows(dims(x)[2:], kernel_shape, strides, None, pads)
    sizes = [(w.size - 1) * w.stride + w.kernel - w.before - w.after for w in windows]
    shape = [*dims(x)[:2], *sizes]
    if output_shape is not None:
        # The indices address this shape, as in ONNX Runtime and the frameworks that export them.
        shape = g.ints(output_shape, "output_shape")
    zeros = g.full([math.prod(shape)], 0, dtype(x))
    flat = g.op("ScatterElements", zeros, g.reshape(indices, [-1]), g.reshape(x, [-1]), axis=0)
    return g.reshape(flat, shape)


def _is_native(windows: Sequence[Window]) -> bool:
    plain = [w.floored() for w in windows]
    return all(w.extent == w.kernel > max(w.before, w.after) for w in plain)


def _need_elements(windows: Sequence[Window]) -> None:
    if not all(w.coverage().all() for w in windows):
        raise Unsupported("one of its windows holds only padding", "Use narrower pads.")


def _norm(g: Context, x: ir.Value, p: int, add_up: Callable[[ir.Value], ir.Value]) -> ir.Value:
    if p == 0:
        raise Refusal("its p is 0, which gives no norm")
    with g.full_precision():  # powers overflow float16 long before the norm does
        if p == 2:
            return length(g, add_up(g.mul(x, x)))
        magnitudes = g.op("Abs", x)
        if p == 1:
            return add_up(magnitudes)
        return g.op("Pow", add_up(g.op("Pow", magnitudes, p)), 1 / p)


def _divided_sums(
    g: Context, x: ir.Value, windows: Sequence[Window], divisors: Sequence[Array]
) -> ir.Value:
    """The sum of each window over the product of its divisors, which are given by axis."""
    attrs = window_attributes(windows)
    kernel = attrs["kernel_shape"]
    if _is_native(windows):
        means, counts = g.op("AveragePool", x, **attrs), [w.coverage() for w in windows]
    else:
        channels, gaps = dims(x)[1], [w.dilation for w in windows]
        weight = g.full([channels, 1, *kernel], 1 / math.prod(kernel), dtype(x))
        means = g.op("Conv", x, weight, **attrs, dilations=gaps, group=channels)
        counts = [np.array([size]) for size in kernel]
    ratios = [count / divisor for count, divisor in zip(counts, divisors, strict=True)]
    ratios = [ratio[:1] if (ratio == ratio[0]).all() else ratio for ratio in ratios]
    g.reserve([len(ratio) for ratio in ratios], I64)
    factors = functools.reduce(np.multiply.outer, ratios)
    return means if (factors == 1).all() else g.mul(means, factors.astype(dtype(x)))


def _inner_positions(g: Context, w: Window) -> Array:
    """The positions that each window reads, with padding replaced by the nearest element.

    Repeating an element does not change a maximum.
    """
    g.reserve([w.count, w.kernel], I64)
    positions = w.positions()
    first = np.where(positions >= 0, positions, w.size).min(axis=1, keepdims=True)
    last = np.where(positions < w.size, positions, 0).max(axis=1, keepdims=True)
    return np.clip(positions, first, last).astype(I32)


def _max_positions(
    g: Context, x: ir.Value, windows: Sequence[Window], storage_order: int
) -> ir.Value:
    """The flat position in `x` of each window's first maximum."""
    batch, channels, *sizes = dims(x)
    counts, taps = [w.count for w in windows], math.prod(w.kernel for w in windows)
    g.reserve([*counts, taps], I64)
    coordinates = []
    for axis, w in enumerate(windows):
        shape = [1] * 2 * len(sizes)
        shape[axis], shape[len(sizes) + axis] = w.count, w.kernel
        coordinates.append(_inner_positions(g, w).reshape(shape))
    read = np.ravel_multi_index(coordinates, sizes).reshape(-1, taps).astype(I32)
    named = np.ravel_multi_index(coordinates, sizes, order="F") if storage_order else read

    planes, area = batch * channels, math.prod(sizes)
    candidates = g.gather(g.reshape(x, [planes, area]), read, 1)
    tap = g.op("ArgMax", candidates, axis=2, keepdims=0)
    within = g.gather(g.const(named.ravel(), I64), g.add(tap, np.arange(0, read.size, taps)), 0)
    return g.reshape(g.add(within, np.arange(planes)[:, None] * area), [batch, channels, *counts])
