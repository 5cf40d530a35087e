"""Reading a tensor by slices and by indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect import marks, values
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.layout import broadcast_together

_FAR = 2**62  # beyond the end of any axis
_NO_END = -(2**31)  # how Paddle 3 saves the missing end of a backward slice


@dataclass(frozen=True)
class Span:
    """What an index selects along one axis, with bounds as ONNX's Slice reads them."""

    axis: int
    start: ir.Value | int
    end: ir.Value | int
    step: ir.Value | int
    single: bool  # an integer index, whose axis is dropped

    @property
    def is_computed_index(self) -> bool:
        return self.single and isinstance(self.start, ir.Value)


def spans(
    g: Emitter,
    x: ir.Value,
    bounds: tuple[Ints, Ints, Ints | None],
    axes: Sequence[int],
    dropped: Sequence[int],
) -> list[Span]:
    starts, ends, steps = bounds
    columns = (
        g.items(b, len(axes)) for b in (starts, ends, [1] * len(axes) if steps is None else steps)
    )
    found = []
    for axis, start, end, step in zip(axes, *columns, strict=True):
        single = axis in dropped
        if single and isinstance(start, int):  # x[-1] may be saved as -1:0
            end, step = start + 1 or _FAR, 1
        elif isinstance(step, ir.Value):
            backward = _backward_end(g, g.size(x, axis), start, end)
            end = g.op("Where", g.op("Less", step, 0), g.vector(backward), g.vector(end))
        elif step < 0:
            end = _backward_end(g, g.size(x, axis), start, end)
        found.append(Span(wrap_axis(axis, rank(x)), start, end, step, single))
    return found


def _backward_end(
    g: Emitter, size: ir.Value, start: ir.Value | int, end: ir.Value | int
) -> ir.Value | int:
    """With a negative step ONNX, Paddle 3 and Paddle 2 each read some bounds their own way."""

    def is_before_axis(bound: ir.Value | int) -> ir.Value:
        return g.op("Less", g.vector(bound), g.op("Neg", size))

    if not g.operation.type.endswith("_v1"):
        if isinstance(start, int) and start >= -1:
            return end
        return g.op("Where", is_before_axis(start), _FAR, g.vector(end))  # as in Python: nothing
    if isinstance(end, int) and (end >= -1 or end <= _NO_END):
        return -_FAR if end == -1 else end  # Paddle 2 saves a missing end as -1
    given = g.vector(end)
    if g.operation.type == "strided_slice_v1":
        given = g.op("Where", is_before_axis(end), 0, given)
    return g.op("Where", g.op("Equal", given, -1), -_FAR, given)


def window(g: Emitter, x: ir.Value, chosen: Sequence[Span]) -> ir.Value:
    """What the spans select, with every axis kept."""
    if cuts := [span for span in chosen if not span.is_computed_index]:
        bounds = zip(*((s.start, s.end, s.axis, s.step) for s in cuts), strict=True)
        x = g.op("Slice", x, *map(g.vector, bounds))
    for span in chosen:
        if span.is_computed_index:  # a Slice would make the shape depend on it
            x = g.op("Gather", x, span.start, axis=span.axis)
    return x


@rule("slice", "strided_slice", "strided_slice_v1")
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
    if isinstance(x.type, ir.SequenceType):  # Paddle 2 indexes a tensor array in this way
        if g.declared() is None:
            raise Refusal("a range of a tensor array is not supported", "Index one element.")
        return g.op("SequenceAt", x, g.scalar(g.vector(starts), I64))
    y = window(g, x, spans(g, x, (starts, ends, steps), axes, decrease_axis))
    return g.with_declared_rank(g.op("Squeeze", y, list(decrease_axis))) if decrease_axis else y


_BOUNDS = "Input StartsTensor|StartsTensorList*|@starts EndsTensor|EndsTensorList*|@ends"
legacy("slice", _BOUNDS)
legacy(
    "strided_slice", f"{_BOUNDS} StridesTensor|StridesTensorList*|@strides", to="strided_slice_v1"
)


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
    if lookup := rows.producer():
        marks.REFUSES_NEGATIVES.set(lookup, True)
    if padding_idx == -1:
        return rows
    return g.op("Where", g.unsqueeze(g.op("Equal", ids, padding_idx), [-1]), 0, rows)


# These attributes concern parameter servers and gradients.
_SERVER = "is_sparse is_distributed remote_prefetch entry_config entry table_class table_names "
_SERVER += "trainer_id slot grad_inplace epmap height_sections"
legacy("lookup_table_v2", "Ids W", "Out", "embedding", **dict.fromkeys(_SERVER.split()))
legacy("lookup_table", "Ids W", "Out", "lookup_table", **dict.fromkeys(_SERVER.split()))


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
    return _on_diagonal(g, g.reshape(x, [-1]), offset, padding_value)


def _on_diagonal(g: Emitter, x: ir.Value, offset: int, elsewhere: float) -> ir.Value:
    """The last axis becomes a diagonal of two."""
    row = g.op("Pad", x, [max(offset, 0), max(-offset, 0)], None, [-1])
    columns = g.range(g.size(row, -1))
    on_line = g.op("Equal", g.unsqueeze(g.op("Add", columns, offset), [1]), columns)
    return g.op("Where", on_line, g.unsqueeze(row, [-2]), elsewhere)


@rule("diag_embed")
def diag_embed(g: Emitter, x: ir.Value, *, offset: int, dim1: int, dim2: int) -> ir.Value:
    wide = rank(x) + 1
    pair = [dim1 % wide, dim2 % wide]
    order = [axis for axis in range(wide) if axis not in pair] + pair
    return g.transpose(_on_diagonal(g, x, offset, 0), [order.index(axis) for axis in range(wide)])


legacy("diagonal trace diag_embed", "Input")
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
