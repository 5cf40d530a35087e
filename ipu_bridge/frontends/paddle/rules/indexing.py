"""Reading a tensor by slices and by indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import I64, rank
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.layout import broadcast_together


def sliced(
    g: Emitter, x: ir.Value, starts: Ints, ends: Ints, steps: Ints | None, axes: Sequence[int]
) -> ir.Value:
    if not axes:
        return x
    bounds = g.vector(starts), g.vector(ends)
    return g.op("Slice", x, *bounds, list(axes), None if steps is None else g.vector(steps))


@rule("slice", "strided_slice")
def slice_(
    g: Emitter,
    x: ir.Value,
    starts: Ints,
    ends: Ints,
    steps: Ints | None = None,
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
) -> ir.Value:
    if dropped := [axis in decrease_axis for axis in axes] if decrease_axis else None:
        # x[-1] may be saved as -1:0.
        is_last = g.op("And", g.op("Equal", g.vector(starts), -1), np.array(dropped))
        ends = g.op("Where", is_last, np.int64(2**62), g.vector(ends))
    y = sliced(g, x, starts, ends, steps, axes)
    return g.with_declared_rank(g.op("Squeeze", y, list(decrease_axis))) if dropped else y


_BOUNDS = "Input StartsTensor|StartsTensorList*|@starts EndsTensor|EndsTensorList*|@ends"
legacy("slice", _BOUNDS)
legacy("strided_slice", f"{_BOUNDS} StridesTensor|StridesTensorList*|@strides")


@rule("crop")
def crop(g: Emitter, x: ir.Value, shape: Ints, offsets: Ints) -> ir.Value:
    sizes, starts = g.vector(shape), g.vector(offsets)
    ends = g.op("Where", g.op("Less", sizes, 0), g.op("Shape", x), g.op("Add", starts, sizes))
    return g.op("Slice", x, starts, ends)


legacy("crop_tensor", "X ShapeTensor*|Shape|@shape OffsetsTensor*|Offsets|@offsets", to="crop")


@rule("gather", "index_select")
def gather(
    g: Emitter, x: ir.Value, index: ir.Value, along: Ints | None = None, *, axis: int = 0
) -> ir.Value:
    index = g.reshape(index, [-1]) if rank(index) > 1 else index
    return g.op("Gather", x, index, axis=axis if along is None else g.ints(along, "axis")[0])


@rule("gather_nd")
def gather_nd(g: Emitter, x: ir.Value, index: ir.Value) -> ir.Value:
    return g.with_declared_rank(g.op("GatherND", x, g.cast(index, I64)))


@rule("take_along_axis", "index_sample")
def take_along_axis(g: Emitter, x: ir.Value, index: ir.Value, *, axis: int = 1) -> ir.Value:
    return g.op("GatherElements", x, index, axis=axis)


legacy("gather", "X Index Axis", overwrite=None)
legacy("index_select", "X Index", dim="axis")
legacy("gather_nd index_sample", "X Index")
legacy("take_along_axis", "Input Index", "Result", Axis="axis")


@rule("embedding", "lookup_table")
def embedding(
    g: Emitter, ids: ir.Value, table: ir.Value, *, padding_idx: int = -1, sparse: bool = False
) -> ir.Value:
    """`padding_idx` gives zeros, whatever its row holds."""
    if g.operation.type == "lookup_table":  # its ids end in an axis of one
        ids, table = (table, ids) if values.dtype(ids).kind == "f" else (ids, table)
        ids = g.op("Squeeze", ids, [-1])
    rows = g.op("Gather", table, ids)
    if padding_idx == -1:
        return rows
    return g.op("Where", g.unsqueeze(g.op("Equal", ids, padding_idx), [-1]), 0, rows)


# These attributes concern parameter servers and gradients.
_SERVER = "is_sparse is_distributed remote_prefetch entry_config entry table_class table_names "
_SERVER += "trainer_id slot grad_inplace epmap height_sections"
legacy("lookup_table_v2", "Ids W", to="embedding", **dict.fromkeys(_SERVER.split()))
legacy("lookup_table", "Ids W", **dict.fromkeys(_SERVER.split()))


@rule("diagonal", "trace")
def diagonal(g: Emitter, x: ir.Value, *, offset: int, axis1: int = 0, axis2: int = 1) -> ir.Value:
    pair = [axis1 % rank(x), axis2 % rank(x)]
    rows, columns = (g.size(x, axis) for axis in pair)
    top, left = max(-offset, 0), max(offset, 0)
    steps = g.range(g.op("Min", g.op("Sub", rows, top), g.op("Sub", columns, left)))
    places = g.op("Add", g.op("Mul", g.op("Add", steps, top), columns), g.op("Add", steps, left))
    moved = g.transpose(x, [axis for axis in range(rank(x)) if axis not in pair] + pair)
    y = g.op("Gather", g.reshape(moved, [0] * (rank(x) - 2) + [-1]), places, axis=-1)
    if g.operation.type != "trace":
        return y
    return g.with_declared_rank(g.op("ReduceSum", y, [-1], keepdims=0))


@rule("diag")
def diag(g: Emitter, x: ir.Value, *, offset: int, padding_value: float = 0.0) -> ir.Value:
    if rank(x) == 2:
        return diagonal(g, x, offset=offset)
    row = g.op("Pad", g.reshape(x, [-1]), [max(offset, 0), max(-offset, 0)])
    columns = g.range(g.size(row, 0))
    on_line = g.op("Equal", g.unsqueeze(g.op("Add", columns, offset), [1]), columns)
    return g.op("Where", on_line, row, padding_value)


legacy("diagonal trace", "Input")
legacy("diag_v2", to="diag")


@rule("nonzero")
def nonzero(g: Emitter, x: ir.Value) -> ir.Value:
    return g.transpose(g.op("NonZero", x), [1, 0])


@rule("masked_select")
def masked_select(g: Emitter, x: ir.Value, mask: ir.Value) -> ir.Value:
    x, mask = broadcast_together(g, [x, mask])
    return g.op("Compress", x, g.reshape(mask, [-1]))


legacy("where_index", "Condition", to="nonzero")
legacy("masked_select", "X Mask", "Y")
