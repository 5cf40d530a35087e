"""Operators that add a border to a tensor, or blank out a part of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32, I64
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.layout import Ints, distinct_axes

_Widths = Mapping[int, tuple[int, int]]  # before and after, by axis; a negative one crops


@rule("Pad")
def pad(
    g: Context,
    x: ir.Value,
    pads: Ints,
    value: ir.Value | float | None = None,
    axes: ir.Value | None = None,
    *,
    mode: str = "constant",
) -> ir.Value:
    amounts = g.ints(pads, "pads")
    chosen = distinct_axes(g.ints(axes or range(rank(x)), "axes"), rank(x))
    if len(amounts) != 2 * len(chosen):
        raise Refusal(f"it has {len(amounts)} pads for {len(chosen)} axes")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Refusal(f"its mode {mode!r} is not one of ONNX's")
    widths = {axis: (amounts[i], amounts[i + len(chosen)]) for i, axis in enumerate(chosen)}
    if mode != "constant":
        return _pad_with_own_elements(g, x, widths, mode)
    if not isinstance(value, ir.Value):
        value = g.const(value or 0, dtype(x))
    return _pad_with_value(g, x, widths, g.const(0, dtype(x)) if 0 in dims(value) else value)


@rule("CenterCropPad")
def center_crop_pad(
    g: Context, x: ir.Value, shape: ir.Value, *, axes: Sequence[int] | None = None
) -> ir.Value:
    chosen, widths = distinct_axes(axes or range(rank(x)), rank(x)), {}
    for axis, size in zip(chosen, g.ints(shape, "shape"), strict=True):
        growth = size - dims(x)[axis]
        before = int(growth / 2)  # towards zero: the odd element goes, or comes, at the end
        widths[axis] = (before, growth - before)
    return _pad_with_value(g, x, widths, g.const(0, dtype(x)))


def _padded_shape(x: ir.Value, widths: _Widths) -> list[int]:
    shape = [size + sum(widths.get(axis, ())) for axis, size in enumerate(dims(x))]
    if min(shape, default=0) < 0:
        raise Refusal(f"its negative pads remove more than the shape {dims(x)} has")
    return shape


def _crop(g: Context, x: ir.Value, widths: _Widths) -> tuple[ir.Value, _Widths]:
    """Apply the negative widths, and return the ones that remain."""
    kept = {axis: slice(max(-a, 0), b if b < 0 else None) for axis, (a, b) in widths.items()}
    rest = {axis: (max(a, 0), max(b, 0)) for axis, (a, b) in widths.items() if max(a, b) > 0}
    return g.slice(x, kept), rest


def _pads_operand(x: ir.Value, widths: _Widths) -> list[int]:
    return [widths.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank(x))]


def _pad_with_value(g: Context, x: ir.Value, widths: _Widths, value: ir.Value) -> ir.Value:
    shape, value = _padded_shape(x, widths), g.reshape(value, [])
    x, widths = _crop(g, x, widths)
    if 0 in dims(x):
        return g.expand(value, shape)
    known = constant(value)
    if widths and known is not None and dtype(x) != BOOL:
        number = known.item()
        if dtype(x).kind == "f" or abs(number) <= 2**24:  # PopART reads it as a float32
            return g.op("Pad", x, _pads_operand(x, widths), number or None)
    for axis, sides in widths.items():
        outer, inner = dims(x)[:axis], dims(x)[axis + 1 :]
        before, after = (g.expand(value, [*outer, width, *inner]) for width in sides)
        x = g.concat([before, x, after], axis)
    return x


def _pad_with_own_elements(g: Context, x: ir.Value, widths: _Widths, mode: Any) -> ir.Value:
    shape = _padded_shape(x, widths)
    if 0 in shape:
        return g.full(shape, 0, dtype(x))
    x, widths = _crop(g, x, widths)
    if 0 in dims(x):
        raise Refusal(f"an empty tensor has no elements to pad with in mode {mode!r}")
    native = {}
    for axis, (before, after) in widths.items():
        size = dims(x)[axis]
        if mode == "edge" or (mode == "reflect" and max(before, after) < size):
            native[axis] = (before, after)
        elif mode == "wrap" and max(before, after) <= size:
            head, tail = (g.slice(x, {axis: s}) for s in (slice(after), slice(size - before, size)))
            x = g.concat([tail, x, head], axis)
        else:
            g.reserve([shape[axis]], I32)
            x = g.gather(x, np.pad(np.arange(size, dtype=I32), (before, after), mode), axis)
    return g.op("Pad", x, _pads_operand(x, native), mode=mode) if native else x


@rule("Trilu")
def trilu(g: Context, x: ir.Value, k: ir.Value | None = None, *, upper: int = 1) -> ir.Value:
    if 0 in dims(x):
        return x
    rows, columns = dims(x)[-2:]
    if k is None or constant(k) is not None:
        diagonal = min(max(g.number(k or 0, "k"), -rows), columns)
        g.reserve([rows, columns], BOOL)
        below = np.tri(rows, columns, diagonal - bool(upper), BOOL)
        blank = g.const(below if upper else ~below)
    else:
        diagonals = g.sub(np.arange(columns, dtype=I64), np.arange(rows, dtype=I64)[:, None])
        blank = g.op("Less" if upper else "Greater", diagonals, g.reshape(k, []))
    return g.where(blank, 0, x)
