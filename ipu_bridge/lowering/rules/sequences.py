"""Sequences and optionals. They exist only while compiling, as lists of values and as None."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I64
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import constant, dims, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.growing import GrowingSequence
from ipu_bridge.lowering.registry import Context, Item, rule
from ipu_bridge.lowering.rules.control_flow import need_unrollable, tensors
from ipu_bridge.lowering.rules.indexing import take
from ipu_bridge.lowering.rules.layout import stack, unstack

Tensors = list[ir.Value]


def _position(g: Context, items: Tensors, position: ir.Value | int, *, last: int) -> int:
    index = int(g.number(position, "position"))
    if not -len(items) <= index <= last:
        raise Refusal(f"the position {index} is outside a sequence of length {len(items)}")
    return index + len(items) if index < 0 else index


@rule("SequenceEmpty")
def sequence_empty(g: Context, *, dtype: int | None = None) -> Tensors:
    """The tensors that are inserted later carry the dtype."""
    return []


@rule("SequenceConstruct")
def sequence_construct(g: Context, *items: ir.Value) -> Tensors:
    return list(items)


@rule("SequenceLength")
def sequence_length(g: Context, items: Tensors) -> ir.Value:
    return items.length(g) if isinstance(items, GrowingSequence) else g.const(len(items), I64)


@rule("SequenceAt")
def sequence_at(g: Context, items: Tensors, position: ir.Value) -> ir.Value:
    if isinstance(items, GrowingSequence):
        return items.at(g, position)
    if constant(position) is None and len({dims(item) for item in items}) == 1:
        return take(g, stack(g, items, 0), g.reshape(position, []), 0)
    return items[_position(g, items, position, last=len(items) - 1)]


@rule("SequenceInsert")
def sequence_insert(
    g: Context, items: Tensors, item: ir.Value, position: ir.Value | None = None
) -> Tensors:
    if isinstance(items, GrowingSequence):
        return items.inserted(g, item, position)
    index = _position(g, items, position or len(items), last=len(items))
    return [*items[:index], item, *items[index:]]


@rule("SequenceErase")
def sequence_erase(g: Context, items: Tensors, position: ir.Value | None = None) -> Tensors:
    index = _position(g, items, position or -1, last=len(items) - 1)
    return [*items[:index], *items[index + 1 :]]


@rule("SplitToSequence")
def split_to_sequence(
    g: Context, x: ir.Value, split: ir.Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    if split is None and not keepdims:
        return unstack(g, x, axis)
    sizes = g.ints(split or [1], "split")
    if split is None or rank(split) == 0:
        length, chunk = dims(x)[wrap_axis(axis, rank(x))], sizes[0]
        if chunk < 1:
            raise Refusal(f"it splits into parts of size {chunk}")
        sizes = [min(chunk, length - start) for start in range(0, length, chunk)]
    return g.split(x, sizes, axis)


@rule("ConcatFromSequence")
def concat_from_sequence(g: Context, items: Tensors, *, axis: int, new_axis: int = 0) -> ir.Value:
    if not items:
        raise Refusal("its sequence is empty, so its result has no shape")
    return stack(g, items, axis) if new_axis else g.concat(items, axis)


@rule("SequenceMap")
def sequence_map(g: Context, first: Tensors, *others: Item, body: ir.Graph) -> tuple[Tensors, ...]:
    need_unrollable(body, len(first))
    columns = [other if isinstance(other, list) else [other] * len(first) for other in others]
    if any(len(column) != len(first) for column in columns):
        raise Refusal("its sequences differ in length")
    rows = []
    with g.unrolling.loop(g.node, body):
        for inputs in zip(first, *columns, strict=True):
            g.unrolling.begin_trip(len(first), inputs)
            rows.append(tensors(g.call(body, inputs)))
    return tuple([row[i] for row in rows] for i in range(len(body.outputs)))


@rule("Optional")
def optional(g: Context, item: Item = None, *, type: object = None) -> Item:
    return item


@rule("OptionalHasElement")
def optional_has_element(g: Context, item: Item = None) -> ir.Value:
    return g.const(item is not None, BOOL)


@rule("OptionalGetElement")
def optional_get_element(g: Context, item: Item) -> Item:
    if item is None:
        raise Refusal("its optional input is absent")
    return item
