"""Writing into a tensor by slices and by indices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I64
from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.arithmetic import as_result, where
from ipu_bridge.frontends.paddle.rules.creation import filled, full_like
from ipu_bridge.frontends.paddle.rules.indexing import Span, diagonal, spans, window
from ipu_bridge.frontends.paddle.rules.layout import broadcast_together, stack

_REDUCTIONS = {"assign": "none", "add": "add", "mul": "mul", "multiply": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min", "mean": "add"}
_POOLS = {"SUM": "add", "MEAN": "mean", "MAX": "amax", "MIN": "amin"}


def _replaced(g: Emitter, x: ir.Value, chosen: Sequence[Span], part: ir.Value) -> ir.Value:
    """`x` with `part` for its window. Joining slices, axis by axis, is cheaper than a scatter."""
    if not chosen:
        return part
    span, axis = chosen[0], chosen[0].axis
    part = _replaced(g, window(g, x, [span]), chosen[1:], part)
    size, length = g.size(x, axis), g.op("Shape", part, start=axis, end=axis + 1)
    if span.step == 1 and not span.is_computed_index:
        before = g.op("Slice", x, [0], g.vector(span.start), [axis])
        after = g.op("Slice", x, g.op("Add", g.size(before, axis), length), size, [axis])
        return g.op("Concat", before, part, after, axis=axis)
    places = g.range(size)
    written = window(g, places, [dataclasses.replace(span, axis=0)])
    sources = g.op("ScatterElements", places, written, g.op("Add", g.range(length), size))
    return g.op("Gather", g.op("Concat", x, part, axis=axis), sources, axis=axis)


@rule("set_value_with_tensor", "set_value_v1")
def set_slice(
    g: Emitter,
    x: ir.Value,
    value: ir.Value | None,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    literal: Sequence[float] = (),
) -> ir.Value:
    if value is None:
        value = g.const(np.reshape(literal, shape), values.dtype(x))
    chosen = spans(g, x, (starts, ends, steps), axes, decrease_axes)
    kept = window(g, x, chosen)
    seen = g.unsqueeze(kept, [axis + index for index, axis in enumerate(none_axes)])
    dropped = [axis + sum(new <= axis for new in none_axes) for axis in decrease_axes]
    seen = g.op("Squeeze", seen, dropped) if dropped else seen
    updates = g.op("Expand", as_result(g, value), g.op("Shape", seen))
    return _replaced(g, x, chosen, g.op("Reshape", updates, g.op("Shape", kept), allowzero=1))


@rule("set_value")
def set_slice_to_literal(
    g: Emitter,
    x: ir.Value,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    shape: Sequence[int],
    values: Sequence[float],
) -> ir.Value:
    places: Any = {"axes": axes, "decrease_axes": decrease_axes, "none_axes": none_axes}
    return set_slice(g, x, None, starts, ends, steps, **places, shape=shape, literal=values)


_TYPED_VALUES = [f"{kind}_values" for kind in ("bool", "fp16", "fp32", "fp64", "int32", "int64")]
legacy(
    "set_value",
    "Input ValueTensor StartsTensorList*|@starts EndsTensorList*|@ends StepsTensorList*|@steps",
    to="set_value_v1",
    dtype=None,
    **dict.fromkeys(["values", *_TYPED_VALUES], "literal"),
)


@rule("scatter")
def scatter(
    g: Emitter, x: ir.Value, index: ir.Value, updates: ir.Value, *, overwrite: bool = True
) -> ir.Value:
    """Without `overwrite`, the rows named become the sum of their updates."""
    rows = g.reshape(g.cast(index, I64), [-1, 1])
    if rank(updates) < rank(x):
        updates = g.unsqueeze(updates, [0])
    updates = g.op("Slice", updates, [0], g.size(rows, 0))  # spare rows are allowed
    if overwrite:
        return g.op("ScatterND", x, rows, updates)
    zeros = g.op("Expand", g.const(0, values.dtype(x)), g.op("Shape", updates))
    return g.op("ScatterND", g.op("ScatterND", x, rows, zeros), rows, updates, reduction="add")


@rule("scatter_nd_add")
def scatter_nd_add(g: Emitter, x: ir.Value, index: ir.Value, updates: ir.Value) -> ir.Value:
    return g.op("ScatterND", x, g.cast(index, I64), updates, reduction="add")


@rule("index_add")
def index_add(g: Emitter, x: ir.Value, index: ir.Value, terms: ir.Value, *, axis: int) -> ir.Value:
    line = g.reshape(index, [-1] + [1] * (rank(x) - 1 - axis % rank(x)))
    places = g.op("Expand", line, g.op("Shape", terms))
    return g.op("ScatterElements", x, places, terms, axis=axis, reduction="add")


def _positions(g: Emitter, index: ir.Value) -> list[ir.Value]:
    if values.dtype(index) != BOOL:
        return [g.cast(index, I64)]
    return [g.op("Gather", g.op("NonZero", index), np.int64(axis)) for axis in range(rank(index))]


@rule("index_put")
def index_put(
    g: Emitter, x: ir.Value, indices: Sequence[ir.Value], value: ir.Value, *, accumulate: bool
) -> ir.Value:
    if len(indices) == 1 and values.dtype(mask := indices[0]) == BOOL:
        trailing = rank(x) - rank(mask)
        if rank(value) > trailing and (value.shape or [0])[0] != 1:  # a row for each true place
            order = g.op("CumSum", g.reshape(g.cast(mask, I64), [-1]), 0)
            order = g.reshape(g.op("Min", order, g.size(value, 0)), g.sizes(mask))
            value = g.op("Gather", g.op("Pad", value, [1, 0], None, [0]), order)
        update = g.op("Add", x, value) if accumulate else value
        return where(g, g.unsqueeze(mask, range(-trailing, 0)), update, x)
    indices = [column for index in indices for column in _positions(g, index)]
    columns = broadcast_together(g, indices)
    shape = [g.op("Shape", columns[0]), *g.sizes(x)[len(indices) :]]
    updates, reduction = g.op("Expand", value, g.vector(shape)), "add" if accumulate else "none"
    return g.op("ScatterND", x, stack(g, columns, axis=-1), updates, reduction=reduction)


@rule("put_along_axis")
def put_along_axis(
    g: Emitter,
    x: ir.Value,
    index: ir.Value,
    updates: ir.Value,
    *,
    axis: int,
    reduce: str,
    include_self: bool = True,
) -> ir.Value:
    updates = g.op("Slice", updates, [0] * rank(index), g.op("Shape", index))
    return _merged(g, "ScatterElements", x, index, updates, reduce, include_self, axis=axis)


def _merged(
    g: Emitter,
    op_type: str,
    x: ir.Value,
    index: ir.Value,
    updates: ir.Value,
    how: str,
    include_self: bool,
    **attrs: int,
) -> ir.Value:
    """Without `include_self`, what `x` holds at a place that is written takes no part."""

    def put(target: ir.Value, data: ir.Value | int, reduction: str) -> ir.Value:
        if isinstance(data, int):
            data = filled(g, g.op("Shape", updates), g.const(data, values.dtype(x)))
        return g.op(op_type, target, index, data, reduction=reduction, **attrs)

    if how not in _REDUCTIONS or (how == "mean" and values.dtype(x).kind in "iu"):
        raise Refusal(f"reduce={how!r} is not supported for {values.dtype(x)}")
    reduction = _REDUCTIONS[how]
    if not include_self and reduction != "none":
        x = put(x, {"add": 0, "mul": 1}.get(reduction, updates), "none")
    y = put(x, updates, reduction)
    if how != "mean":
        return y
    counts = put(full_like(g, x, include_self), 1, "add")
    return g.op("Div", y, g.op("Max", counts, 1))


@rule("segment_pool")
def pool_segments(g: Emitter, x: ir.Value, ids: ir.Value, *, pooltype: str) -> ir.Value:
    return _pooled(g, x, ids, g.op("Add", g.op("ReduceMax", ids), 1), pooltype)


@rule("send_u_recv")
def pass_messages(
    g: Emitter, x: ir.Value, senders: ir.Value, receivers: ir.Value, size: Ints, *, reduce_op: str
) -> ir.Value:
    asked = g.vector(size)
    count = g.op("Where", g.op("Greater", asked, 0), asked, g.size(x, 0))
    return _pooled(g, g.op("Gather", x, g.reshape(senders, [-1])), receivers, count, reduce_op)


def _pooled(g: Emitter, rows: ir.Value, ids: ir.Value, count: ir.Value, pool: str) -> ir.Value:
    """A group without rows is 0."""
    shape = [count, g.op("Shape", rows, start=1)]
    zeros = filled(g, shape, g.const(0, values.dtype(rows)))
    index = g.reshape(g.cast(ids, I64), [-1, 1])
    return _merged(g, "ScatterND", zeros, index, rows, _POOLS[pool], include_self=pool == "SUM")


@rule("fill_diagonal_tensor")
def set_diagonal(
    g: Emitter, x: ir.Value, y: ir.Value, *, offset: int, dim1: int, dim2: int
) -> ir.Value:
    places = g.reshape(g.range(g.op("Size", x)), g.sizes(x))
    places.shape = x.shape
    places = diagonal(g, places, offset=offset, axis1=dim1, axis2=dim2)
    flat = (g.reshape(tensor, [-1]) for tensor in (x, places, y))
    return g.reshape(g.op("ScatterElements", *flat), g.sizes(x))


legacy("scatter", "X Ids Updates")
legacy("scatter_nd_add", "X Index Updates")
legacy("index_add", "X Index AddValue")
legacy("index_put", "x indices* value", "out")
_RENAMED = {name.capitalize(): name for name in ("axis", "reduce", "include_self")}
legacy("put_along_axis", "Input Index Value", "Result", **_RENAMED)
legacy("segment_pool", "X SegmentIds")
legacy("graph_send_recv", "X Src_index Dst_index Out_size|@out_size", to="send_u_recv")
legacy("fill_diagonal_tensor", "X Y")
