"""Prove, operator by operator, that a graph computes each row of a batch alone and all rows alike.

A value's rows are followed as their stride in the flattened tensor, so that they survive reshaping.
Where they cannot be followed, every later value is in doubt.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.operators import MIXED, OPERATORS, STATIC_FLOATS, STATIC_INTS, Family
from ipu_bridge.dialect.shapes import with_axis
from ipu_bridge.dialect.values import attributes, constant, dims, operands

# The operands, by operator, that only restate the shape of the result.
_SHAPE_OPERANDS = {"Expand": 1, "Slice": 2}


class Doubt(NamedTuple):
    """The node at which the proof stopped."""

    node: ir.Node
    mixes: bool  # it surely combines rows; otherwise it may be harmless


class RowProof:
    """Where the rows are in each value of a graph whose inputs have `rows` of them along axis 0.

    A value that has neither a stride nor a doubt does not depend on the inputs. With one row
    nothing can be told, so there must be at least two.

    With `resume`, the proof goes on where a value in doubt rejoins it and seems to have its rows on
    axis 0. The caller must check the values in `assumed`, which is cheaper than checking outputs.
    """

    def __init__(self, graph: ir.Graph, rows: int, resume: bool = False) -> None:
        self.graph, self.rows = graph, rows
        self.strides = {value: math.prod(dims(value)[1:]) for value in graph.inputs}
        self.doubts: dict[ir.Value, Doubt] = {}
        # Each with its counterpart in another graph, once `difference_from` has found that.
        self.assumed: dict[ir.Value, ir.Value | None] = {}
        for node in graph:
            if resume:
                self._resume_at(node)
            earlier = [self.doubts[value] for value in operands(node) if value in self.doubts]
            for y in node.outputs:
                found = self._follow(node, y)
                if doubts := [*earlier, found] if isinstance(found, Doubt) else earlier:
                    self.doubts[y] = max(doubts, key=lambda doubt: doubt.mixes)
                elif isinstance(found, int):
                    self.strides[y] = found

    def axis(self, value: ir.Value) -> int | None:
        """The one axis that holds the value's rows, perhaps merged with other dimensions."""
        if value in self.strides:
            for axis, size in enumerate(dims(value)):
                within, rest = divmod(self.strides[value], _stride(value, axis))
                if not rest and size % (within * self.rows) == 0:
                    return axis
        return None

    def _resume_at(self, node: ir.Node) -> None:
        is_costly = OPERATORS[node.op_type].family is Family.LAYER
        if is_costly or any(value in self.strides for value in operands(node)):
            for value in operands(node):
                doubt = self.doubts.get(value)
                if doubt and not doubt.mixes and dims(value)[:1] == (self.rows,):
                    del self.doubts[value]
                    self.strides[value], self.assumed[value] = _stride(value, 0), None

    def _follow(self, node: ir.Node, y: ir.Value) -> int | Doubt | None:
        """The stride of the rows in a result, or None if no operand has rows."""
        with_rows = [(i, v) for i, v in enumerate(node.inputs) if v and v in self.strides]
        if not with_rows:
            return None
        if node.op_type == "Reshape":
            return self.strides[with_rows[0][1]]
        places: set[tuple[int, int] | None] = set()
        for index, value in with_rows:
            axis = self.axis(value)
            moved = None if axis is None else OPERATORS[node.op_type].axes(node, index, axis, y)
            if moved == MIXED:
                return Doubt(node, mixes=True)
            if axis is None or moved is None or dims(y)[moved : moved + 1] != (dims(value)[axis],):
                places.add(None)
            else:
                places.add((moved, self.strides[value] // _stride(value, axis)))
        place = places.pop()
        if place is None or None in places:
            return Doubt(node, mixes=False)
        if places:  # with rows in two places of one result, each meets every other
            return Doubt(node, mixes=True)
        moved, within = place
        for index, shared in enumerate(node.inputs):
            if shared is None or shared in self.strides:
                continue
            axis = _axis_that_becomes(node, index, y, moved)
            if axis is not None and _common_row(shared, axis, self.rows, within) is None:
                return Doubt(node, mixes=False)
        return within * _stride(y, moved)

    def difference_from(self, other: ir.Graph, rows: int, output: int) -> ir.Node | None:
        """A node at which the graph for another number of rows may treat a row differently.

        The output must have a stride. Shape arithmetic is folded by now, so it shows only here.
        """
        pending, seen = [(self.graph.outputs[output], other.outputs[output])], set()
        inputs = dict(zip(self.graph.inputs, other.inputs, strict=True))
        while pending:
            ours, theirs = pair = pending.pop()
            if pair in seen:
                continue
            seen.add(pair)
            y, twin_y = self._before_reshaping(ours), self._before_reshaping(theirs)
            if y in self.assumed:
                if self.assumed[y] not in (None, twin_y):
                    return y.producer()
                self.assumed[y] = twin_y
                continue
            node, twin = y.producer(), twin_y.producer()
            if node is None or twin is None:
                if inputs.get(y) is not twin_y:
                    return node or twin or next(iter(self.graph))
                continue
            if not self._is_alike(node, twin, y, twin_y, rows):
                return node
            pending += [
                (a, b)
                for a, b in zip(operands(node), operands(twin), strict=True)
                if a in self.strides
            ]
        return None

    def shape_for(self, value: ir.Value, rows: int) -> Dims | None:
        """The shape that a value with a stride would have for another number of rows."""
        if (axis := self.axis(value)) is None:
            return None
        return with_axis(dims(value), axis, dims(value)[axis] // self.rows * rows)

    def _before_reshaping(self, value: ir.Value) -> ir.Value:
        while value not in self.assumed and (node := value.producer()):
            if node.op_type not in ("Reshape", "Identity"):
                break
            value = operands(node)[0]
        return value

    def _is_alike(
        self, node: ir.Node, twin: ir.Node, y: ir.Value, twin_y: ir.Value, rows: int
    ) -> bool:
        def form(node: ir.Node, y: ir.Value) -> object:
            return node.op_type, attributes(node), y.dtype, y.index(), [*map(bool, node.inputs)]

        moved = self.axis(y)
        if moved is None or form(node, y) != form(twin, twin_y):
            return False
        within = self.strides[y] // _stride(y, moved)
        for index, (ours, theirs) in enumerate(zip(node.inputs, twin.inputs, strict=True)):
            if ours is None or theirs is None or _SHAPE_OPERANDS.get(node.op_type) == index:
                continue
            if ours in self.strides:
                is_alike = dims(theirs) == self.shape_for(ours, rows)
            elif (axis := _axis_that_becomes(node, index, y, moved)) is None:
                is_alike = are_equal(constant(ours), constant(theirs))
            else:
                row = _common_row(ours, axis, self.rows, within)
                is_alike = are_equal(row, _common_row(theirs, axis, rows, within))
            if not is_alike:
                return False
        return dims(twin_y) == self.shape_for(y, rows)


def are_equal(a: Array | None, b: Array | None) -> bool:
    """Whether both are known and hold the same. A weight that both share is not read."""
    if a is None or b is None or a.shape != b.shape:
        return False
    if a.__array_interface__ == b.__array_interface__:
        return True
    a, b = unrepeated(a), unrepeated(b)
    return bool((a == b).all() or ((a == b) | ((a != a) & (b != b))).all())


def _stride(value: ir.Value, axis: int) -> int:
    return math.prod(dims(value)[axis + 1 :])


def _axis_that_becomes(node: ir.Node, index: int, y: ir.Value, target: int) -> int | None:
    """The axis of an operand that runs along this axis of a result, unless it is broadcast."""
    operator, value = OPERATORS[node.op_type], node.inputs[index]
    if value is None or operator.role(index) in (STATIC_INTS, STATIC_FLOATS):
        return None
    for axis, size in enumerate(dims(value)):
        if size > 1 and operator.axes(node, index, axis, y) == target:
            return axis
    return None


def _common_row(value: ir.Value, axis: int, rows: int, within: int) -> Array | None:
    """What a constant holds for each row along `axis`, if that is the same for all."""
    data = constant(value)
    if data is None or data.ndim <= axis or data.shape[axis] % (rows * within):
        return None
    split = data.reshape(with_axis(data.shape, axis, -1, rows, within))
    first = np.moveaxis(split, axis + 1, 0)
    return first[0] if are_equal(first, np.broadcast_to(first[0], first.shape)) else None
