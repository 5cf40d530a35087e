"""Gradient operators that have no efficient form in the dialect, with their meaning."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.lstm_steps import lstm_steps
from ipu_bridge.base.dtypes import F32, I64, Dims
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import new_value

DOMAIN = "ipu_bridge.autodiff"
_MOST_TILE_SIZE = 16
_MOST_ROWS_BY_PRODUCT = 64  # up to here a product with one-hot rows is faster than scattering


def emit(
    g: Builder, op_type: str, inputs: Sequence[ir.Value | None], shape: Dims, **attrs: Sequence[int]
) -> ir.Value:
    lists = [ir.AttrInt64s(name, value) for name, value in attrs.items()]
    node = ir.Node(DOMAIN, op_type, inputs, lists, outputs=[new_value(F32, shape)])
    marks.ORIGINS.set(node, g.origins)
    g.graph.append(node)
    return node.outputs[0]


def _zeros(out: StandardGraph, shape: Sequence[int]) -> str:
    return out.op("ConstantOfShape", out.ints(shape))


def _max_pool(out: StandardGraph, shape: Dims, x: str, dy: str, **window: Sequence[int]) -> str:
    """Each window's gradient goes to its first largest element."""
    kernel = list(window["kernel_shape"])
    is_tiled = kernel == list(window["strides"]) and not np.any(np.mod(shape[2:], kernel))
    is_plain = len(kernel) == 2 and not any(window["pads"])
    if is_tiled and is_plain and math.prod(kernel) <= _MOST_TILE_SIZE:
        return _tiled_max_pool(out, shape, x, dy, *kernel)
    _, positions = out.multi("MaxPool", 2, x, **window)
    flat = (out.reshape(name, [-1]) for name in (positions, dy))
    summed = out.op("ScatterElements", _zeros(out, [math.prod(shape)]), *flat, reduction="add")
    return out.reshape(summed, shape)


def _tiled_max_pool(out: StandardGraph, shape: Dims, x: str, dy: str, high: int, wide: int) -> str:
    """For windows that tile the image. ONNX Runtime's MaxPool is slow to give positions."""

    def swapped(name: str, *sizes: int) -> str:
        return out.op("Transpose", out.reshape(name, sizes), perm=[1, 0])

    def parts(name: str, count: int, axis: int) -> list[str]:
        return out.multi("Split", count, name, out.ints([1] * count), axis=axis)

    width = shape[3] // wide
    columns = parts(out.reshape(swapped(x, -1, wide), [wide, -1, high, width]), wide, 0)
    by_column = [parts(column, high, 2) for column in columns]
    taps = [column[row] for row in range(high) for column in by_column]
    largest, unclaimed, shares = out.op("Max", *taps), out.reshape(dy, [1, -1, 1, width]), []
    for tap in taps[:-1]:
        shares.append(out.op("Mul", out.cast(out.op("Equal", tap, largest), F32), unclaimed))
        unclaimed = out.op("Sub", unclaimed, shares[-1])
    shares.append(unclaimed)
    columns = [out.op("Concat", *shares[column::wide], axis=2) for column in range(wide)]
    return out.reshape(swapped(out.op("Concat", *columns, axis=0), wide, -1), shape)


def sum_of_rows(out: StandardGraph, x: str, rows: int) -> str:
    """As one row. ONNX Runtime multiplies by ones several times as fast as it adds rows."""
    ones = out.op("Expand", out.constant(1, F32), out.ints([1, rows]))
    return out.op("MatMul", ones, out.reshape(x, [rows, -1]))


def _sum_rows(out: StandardGraph, shape: Dims, indices: str, rows: str) -> str:
    if shape[0] <= _MOST_ROWS_BY_PRODUCT:
        table_rows = out.constant(np.arange(shape[0]).reshape(-1, 1), I64)
        chosen = out.op("Equal", table_rows, out.cast(out.reshape(indices, [1, -1]), I64))
        return out.op("MatMul", out.cast(chosen, F32), rows)
    # ONNX Runtime's ScatterND adds rows from several threads, which loses repeated ones.
    column = out.cast(out.reshape(indices, [-1, 1]), I64)
    everywhere = out.op("Expand", column, out.ints([1, shape[1]]))
    return out.op("ScatterElements", _zeros(out, shape), everywhere, rows, reduction="add")


def _lstm_history(
    out: StandardGraph, shape: Dims, *operands: str, steps: Sequence[int], field: Sequence[int]
) -> str:
    """One field of `lstm_steps.Step` for all steps, joined along axis 0."""
    history = lstm_steps(out, steps[0], shape[0] // steps[0], shape[1], *operands)
    return out.op("Concat", *(step[field[0]] for step in history), axis=0)


def _conv_weights(
    out: StandardGraph,
    shape: Dims,
    x: str,
    dy: str,
    *,
    dy_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> str:
    """Each tap's gradient is the product of `dy` and the part of the image that the tap read.

    The taps go row by row, so that only a few copies of the image exist at a time.
    """
    (batch, filters, *field), (_, channels, *kernel) = dy_shape, shape
    padded = out.op("Pad", x, out.ints([0, 0, *pads[: len(field)], 0, 0, *pads[len(field) :]]))
    spans = (np.array(field) - 1) * strides + 1

    def read_by(image: str, taps: Sequence[int], axes: list[int]) -> str:
        starts = np.multiply(taps, np.take(dilations, axes))
        limits = (starts, starts + spans[axes], np.add(axes, 2), np.take(strides, axes))
        return out.op("Slice", image, *(out.ints(x.tolist()) for x in limits))

    *others, last = range(len(field))
    columns = (read_by(padded, [tap], [last]) for tap in range(kernel[last]))
    side_by_side = out.op("Concat", *columns, axis=1)
    channels_last = out.op("Transpose", dy, perm=[0, *range(2, len(shape)), 1])
    pixels, rows = out.reshape(channels_last, [batch, -1, filters]), []
    for row in itertools.product(*map(range, kernel[:last])):
        read = read_by(side_by_side, row, others) if others else side_by_side
        products = out.op("MatMul", out.reshape(read, [batch, -1, math.prod(field)]), pixels)
        rows.append(sum_of_rows(out, products, batch))
    by_tap = out.reshape(out.op("Concat", *rows, axis=1), [-1, channels, filters])
    return out.reshape(out.op("Transpose", by_tap, perm=[2, 1, 0]), shape)


MEANINGS: dict[str, Callable[..., str]] = {
    "ConvWeightGradient": _conv_weights,
    "LstmHistory": _lstm_history,
    "MaxPoolGradient": _max_pool,
    "SumRows": _sum_rows,
}
