"""Convolutions and their transposes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.windows import (
    SAME,
    Ints,
    Window,
    declared_windows,
    share_padding,
    sliding_windows,
    window_attributes,
)


@rule("Conv")
def conv(
    g: Context,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    kernel = kernel_of(weight, kernel_shape)
    windows = sliding_windows(dims(x)[2:], kernel, strides, dilations, pads, auto_pad)
    if 0 in dims(x):
        shape = [dims(x)[0], dims(weight)[0], *(w.count for w in windows)]
        return add_bias(g, g.full(shape, 0, dtype(x)), bias)
    gaps = [w.dilation for w in windows]
    return g.op("Conv", x, weight, bias, **window_attributes(windows), dilations=gaps, group=group)


@rule("ConvTranspose")
def conv_transpose(
    g: Context,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> ir.Value:
    """PopART has no dilation here, and turns pads as wide as the kernel into negative padding."""
    kernel = kernel_of(weight, kernel_shape)
    windows = declared_windows(dims(x)[2:], kernel, strides, dilations, pads, auto_pad)
    extras = output_padding or [0] * len(windows)
    sizes = output_shape[-len(windows) :] if output_shape else [None] * len(windows)
    wanted = [_trimmed(*axis, auto_pad) for axis in zip(windows, extras, sizes, strict=True)]

    native, growth, crop, missing = [], [], {}, []
    for axis, w in enumerate(wanted, 2):
        weight = _dilate(g, weight, axis, w.dilation)
        before, after = min(w.before, w.extent - 1), min(max(w.after, 0), w.extent - 1)
        native.append(Window(w.size, w.extent, w.stride, 1, before, after))
        growth.append(min(max(-w.after, 0), w.stride - 1))
        missing.append(max(-w.after, 0) - growth[-1])
        crop[axis] = slice(w.before - before, after - w.after if w.after > after else None)
    attrs = {**window_attributes(native), "output_padding": growth, "group": group}
    if not any(missing):
        return g.slice(g.op("ConvTranspose", x, weight, bias, **attrs), crop)
    y = g.op("ConvTranspose", x, weight, **attrs)
    return add_bias(g, g.slice(g.op("Pad", y, [0] * (rank(x) + 2) + missing), crop), bias)


def _trimmed(w: Window, extra: int, size: int | None, auto_pad: str) -> Window:
    """What is cut from each end of the full result. A negative `after` extends it."""
    full = (w.size - 1) * w.stride + w.extent
    if size is not None:
        w = share_padding(w, full + extra - size, auto_pad)
        return replace(w, after=full - w.before - size)
    if auto_pad in SAME:
        w = share_padding(w, full + extra - w.size * w.stride, auto_pad)
    return replace(w, after=w.after - extra)


def _dilate(g: Context, weight: ir.Value, axis: int, dilation: int) -> ir.Value:
    """Dilate a kernel by inserting zeros between its taps."""
    shape = list(dims(weight))
    if dilation == 1 or shape[axis] == 1:
        return weight
    pads = [0] * 2 * (len(shape) + 1)
    pads[len(shape) + axis + 2] = dilation - 1
    shape[axis] *= dilation
    spread = g.reshape(g.op("Pad", g.unsqueeze(weight, [axis + 1]), pads), shape)
    return g.slice(spread, {axis: slice(1 - dilation)})


def kernel_of(weight: ir.Value, kernel_shape: Ints) -> Sequence[int]:
    if kernel_shape and tuple(kernel_shape) != dims(weight)[2:]:
        raise Refusal(f"its kernel_shape {kernel_shape} does not fit the weights {dims(weight)}")
    return dims(weight)[2:]


def per_channel(g: Context, values: ir.Value, trailing: int) -> ir.Value:
    """One value, or one for each channel, shaped to broadcast over `trailing` later axes."""
    return g.reshape(values, [-1, *[1] * trailing])


def add_bias(g: Context, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return y if bias is None else g.add(y, per_channel(g, bias, rank(y) - 2))
