"""Operators that read elements by index.

PopART has only Gather, along one axis, and does not wrap negative indices. Everything else reads
from a flattened tensor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, I64, Array, Dims
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder, wrap_axis
from ipu_bridge.dialect.operators import DATA, MOVEMENT, OPERATORS, POSITION_OUTPUTS
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule

_NEVER_NEGATIVE = frozenset({"Abs", "Relu"})
# These operators give no negative result if their data operands have none.
_SIGN_KEEPING = (
    (MOVEMENT - {"Pad"})
    | {"Add", "Mul", "Div", "Mod", "Min", "Max", "Where", "Cast", "Floor", "Ceil"}
    | {"CumSum", "ReduceSum", "ReduceMax", "ReduceMin"}
)
_MOST_VALUES_TRACED = 64


def is_non_negative(value: ir.Value) -> bool:
    """Whether the way in which a value is computed proves that no element is below zero."""
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        node, known, element = value.producer(), constant(value), dtype(value)
        if element.kind in "bu" or (known is not None and (known >= 0).all()):
            continue
        wraps_easily = element.kind == "i" and element.itemsize < I32.itemsize
        if node is None or wraps_easily or len(seen) > _MOST_VALUES_TRACED:
            return False
        if node.op_type in _NEVER_NEGATIVE or POSITION_OUTPUTS.get(node.op_type) == value.index():
            continue
        if node.op_type not in _SIGN_KEEPING:
            return False
        role = OPERATORS[node.op_type].role
        fresh = {v for i, v in enumerate(node.inputs) if v and role(i) == DATA} - seen
        seen |= fresh
        pending += fresh
    return True


def wrapped_indices(g: Builder, indices: ir.Value, size: int | Sequence[int]) -> ir.Value:
    """Indices that count from the end, made to count from the start.

    Several sizes go with the last axis of `indices`. An index out of range stays out of range.
    """
    known = constant(indices)
    if known is not None:
        sizes = np.broadcast_to(size, known.shape)
        outside = (known < -sizes) | (known >= sizes)
        if outside.any():
            index, length = known[outside][0], sizes[outside][0]
            raise Refusal(f"the index {index} is outside an axis of size {length}")
    elif 0 in np.ravel(size):
        raise Refusal("it indexes an empty axis")
    return _wrapped(g, indices, size)


def _wrapped(g: Builder, indices: ir.Value, size: int | Sequence[int]) -> ir.Value:
    if is_non_negative(indices):
        return indices
    return g.where(g.op("Less", indices, 0), g.add(indices, size), indices)


def _offsets(
    g: Builder, indices: ir.Value, size: int | Sequence[int], stride: int | Sequence[int], end: int
) -> ir.Value:
    """Multiply indices by their stride.

    An index out of range becomes `end`, because it would otherwise select an element of another
    row.
    """
    wrapped = wrapped_indices(g, indices, size)
    offsets = wrapped if np.all(np.equal(stride, 1)) else g.mul(wrapped, stride)
    if constant(indices) is not None:
        return offsets
    inside = g.op("Less", wrapped, size)
    if wrapped is not indices:
        inside = g.op("And", inside, g.op("Greater", wrapped, -1))
    return g.where(inside, offsets, end)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flat_positions(g: Builder, coordinates: ir.Value, shape: Dims, end: int) -> ir.Value:
    """Row-major positions in `shape` of the coordinates along the last axis.

    A coordinate out of range gives a position that is negative, or `end` or more.
    """
    if not shape:
        return g.full(dims(coordinates)[:-1], 0, dtype(coordinates))
    if len(shape) == 1 and end == shape[0]:
        return g.reshape(wrapped_indices(g, coordinates, end), dims(coordinates)[:-1])
    offsets = _offsets(g, coordinates, shape, _strides(shape), end)
    if len(shape) == 1:
        return g.reshape(offsets, dims(coordinates)[:-1])
    return g.reduce("ReduceSum", offsets, [-1])


def take(g: Builder, x: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """ONNX's Gather. A constant run of indices is a Slice, which costs the device nothing."""
    axis = wrap_axis(axis, rank(x))
    indices = wrapped_indices(g, indices, dims(x)[axis])
    known = constant(indices)
    if known is None or not is_run(known.ravel()):
        return g.gather(x, indices, axis)
    first = int(known.flat[0])
    run = g.slice(x, {axis: slice(first, first + known.size)})
    return g.reshape(run, [*dims(x)[:axis], *known.shape, *dims(x)[axis + 1 :]])


def is_run(numbers: Array) -> bool:
    return numbers.size > 0 and bool((np.diff(numbers) == 1).all())


def take_along(g: Builder, x: ir.Value, indices: ir.Value, axis: int, shape: Dims) -> ir.Value:
    """ONNX's GatherElements, with indices that broadcast to the result's `shape`."""
    if 0 in shape:
        return g.full(shape, 0, dtype(x))
    # Along these axes whole rows are taken, and no index is needed for each element.
    whole = [dims(indices)[i] == 1 and shape[i] == dims(x)[i] for i in range(rank(x))]
    if all(whole[:axis] + whole[axis + 1 :]):
        return take(g, x, g.expand(g.reshape(indices, [-1]), [shape[axis]]), axis)
    lead = max(i for i in range(rank(x)) if i == axis or not whole[i]) + 1
    count, strides = math.prod(dims(x)[:lead]), _strides(dims(x)[:lead])
    indices = g.reshape(indices, dims(indices)[:lead])
    starts = g.const(0, dtype(indices))
    for other in set(range(lead)) - {axis}:
        steps = np.arange(shape[other], dtype=dtype(indices)) * strides[other]
        starts = g.add(starts, steps.reshape(-1, *[1] * (lead - other - 1)))
    positions = g.add(_offsets(g, indices, dims(x)[axis], strides[axis], count), starts)
    rows = g.reshape(x, [count, *dims(x)[lead:]])
    return g.gather(rows, g.expand(positions, shape[:lead]), 0)


def element_axis(x: ir.Value, indices: ir.Value, axis: int) -> int:
    """Check the indices of GatherElements or ScatterElements, and return the wrapped axis."""
    axis = wrap_axis(axis, rank(x))
    others = (i for i in range(rank(x)) if i != axis)
    if rank(indices) != rank(x) or any(dims(indices)[i] > dims(x)[i] for i in others):
        raise Refusal(f"indices of shape {dims(indices)} do not fit the shape {dims(x)}")
    return axis


@rule("Gather")
def gather(g: Context, x: ir.Value, indices: ir.Value, *, axis: int = 0) -> ir.Value:
    if marks.REFUSES_NEGATIVES.get(g.node) and constant(indices) is None:
        return g.gather(x, indices, axis)
    return take(g, x, indices, axis)


@rule("GatherElements")
def gather_elements(g: Context, x: ir.Value, indices: ir.Value, *, axis: int = 0) -> ir.Value:
    axis, shape = element_axis(x, indices, axis), dims(indices)
    # To take whole rows, exporters repeat each index along the row.
    node = indices.producer()
    if node is not None and node.op_type == "Expand" and (source := node.inputs[0]):
        indices = g.unsqueeze(source, range(rank(x) - rank(source)))
    return take_along(g, x, indices, axis, shape)


@rule("GatherND")
def gather_nd(g: Context, x: ir.Value, indices: ir.Value, *, batch_dims: int = 0) -> ir.Value:
    lead, batch = batch_dims + dims(indices)[-1], dims(x)[:batch_dims]
    if lead > rank(x) or batch_dims >= rank(indices) or dims(indices)[:batch_dims] != batch:
        raise Refusal(f"indices of shape {dims(indices)} do not fit the shape {dims(x)}")
    count, indexed = math.prod(dims(x)[:lead]), dims(x)[batch_dims:lead]
    positions = flat_positions(g, indices, indexed, count)
    if math.prod(batch) > 1:
        starts = np.arange(math.prod(batch), dtype=dtype(indices)) * math.prod(indexed)
        positions = g.add(positions, starts.reshape(*batch, *[1] * (rank(positions) - batch_dims)))
    return g.gather(g.reshape(x, [count, *dims(x)[lead:]]), positions, 0)


@rule("Compress")
def compress(g: Context, x: ir.Value, condition: ir.Value, *, axis: int | None = None) -> ir.Value:
    if axis is None:
        x, axis = g.reshape(x, [math.prod(dims(x))]), 0
    chosen = g.array(condition, "condition, which decides the shape of its result,").ravel()
    return take(g, x, g.const(np.flatnonzero(chosen[: dims(x)[wrap_axis(axis, rank(x))]])), axis)


@rule("ReverseSequence")
def reverse_sequence(
    g: Context, x: ir.Value, lengths: ir.Value, *, batch_axis: int = 1, time_axis: int = 0
) -> ir.Value:
    if {batch_axis, time_axis} != {0, 1} or dims(lengths) != (dims(x)[batch_axis],):
        raise Refusal(f"its axes and lengths {dims(lengths)} do not fit the shape {dims(x)}")
    return reverse_within(g, x, lengths, time_axis)


def reverse_within(g: Builder, x: ir.Value, lengths: ir.Value, time_axis: int) -> ir.Value:
    """Reverse the first `lengths` steps of each row. Time and batch are the first two axes."""
    steps = g.const(np.arange(dims(x)[time_axis]), dtype(lengths))
    steps = g.unsqueeze(steps, [i for i in range(rank(x)) if i != time_axis])
    lengths = g.unsqueeze(lengths, [i for i in range(rank(x)) if i != 1 - time_axis])
    sources = g.where(g.op("Less", steps, lengths), g.sub(lengths, g.add(steps, 1)), steps)
    return take_along(g, x, sources, time_axis, dims(x))


@rule("OneHot")
def one_hot(
    g: Context, indices: ir.Value, depth: ir.Value, values: ir.Value, *, axis: int = -1
) -> ir.Value:
    count, axis = int(g.number(depth, "depth")), wrap_axis(axis, rank(indices) + 1)
    if count < 1:
        raise Refusal(f"its depth is {count}")
    g.reserve([count], I64)
    classes = np.arange(count, dtype=I64).reshape(-1, *[1] * (rank(indices) - axis))
    labels = g.unsqueeze(_wrapped(g, g.cast(indices, I64), count), [axis])
    off, on = g.split(g.reshape(values, [2]), [1, 1], 0)
    return g.where(g.op("Equal", labels, classes), on, off)
