"""A copy of a graph that computes only the first position along an axis of one input.

It serves a causal model whose other positions hold padding. The positions are followed as their
stride in the flattened tensor, so that they survive reshaping. A node that mixes them, or through
which they cannot be followed, runs at full size and finds the first position in every place.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64, Dims
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.loops import bodies_in
from ipu_bridge.dialect.operators import MIXED, OPERATORS, STATIC_FLOATS, STATIC_INTS
from ipu_bridge.dialect.shapes import static_numbers, with_axis
from ipu_bridge.dialect.values import attributes, dims, dtype, new_value, operands, origins
from ipu_bridge.dialect.wide import wide_operations


class _Place(NamedTuple):
    """The axis that holds the positions, perhaps merged with others, and their stride along it."""

    axis: int
    within: int


def first_position_only(model: ir.Model, given: ir.Value, axis: int) -> ir.Model | None:
    """The ports and the constants stay the same. None if the graph has a loop."""
    if any(map(bodies_in, model.graph)):
        return None
    return ir.Model(_Narrowing(model.graph, given, axis).graph, ir_version=model.ir_version)


class _Narrowing:
    def __init__(self, source: ir.Graph, given: ir.Value, axis: int) -> None:
        self._count = dims(given)[axis]
        self._places = {given: _Place(axis, 1)}
        # The copies of the source's values: at full size, and with only the first position.
        self._whole = {v: _copy(v) for v in (*source.inputs, *source.initializers.values())}
        self._first: dict[tuple[ir.Value, _Place], ir.Value] = {}
        inputs = [self._whole[value] for value in source.inputs]
        self.graph = ir.Graph(inputs, [], nodes=[], opset_imports=source.opset_imports)
        self._g = Builder(self.graph)
        for node in source:
            self._g.origins = origins(node)
            if not self._add_narrow(node):
                self._add_whole(node)
        self.graph.outputs.extend(map(self._at_full_size, source.outputs))
        self._keep_wide_operations(source)
        for index, value in enumerate(dict.fromkeys(v for n in self.graph for v in operands(n))):
            if value.const_value is not None:
                value.name = value.name or f"first_position/{index}"
                self.graph.register_initializer(value)

    def _keep_wide_operations(self, source: ir.Graph) -> None:
        """They are watched at their recorded shapes, and their operands are found by marks."""
        for _, given in wide_operations(source):
            for value in given:
                if isinstance(value, ir.Value):
                    marks.copy_marks(value, self._at_full_size(value))
        marks.WIDE_OPERATIONS.set(self.graph, marks.WIDE_OPERATIONS.get(source) or [])

    def _add_whole(self, node: ir.Node) -> None:
        inputs = [value and self._at_full_size(value) for value in node.inputs]
        results = [(dtype(y), dims(y)) for y in node.outputs]
        copies = self._g.emit(node.op_type, inputs, attributes(node), results)
        for y, copy in zip(node.outputs, copies, strict=True):
            marks.copy_marks(y, copy)
            self._whole[y] = copy

    def _add_narrow(self, node: ir.Node) -> bool:
        places = {self._follow(node, y) for y in node.outputs}
        if (place := places.pop()) is None or places:
            return False
        if (inputs := self._narrow_operands(node, place)) is None:
            return False
        results = [(dtype(y), self._narrow_shape(y, place)) for y in node.outputs]
        if node.op_type in ("Reshape", "Expand"):
            inputs[1] = self._g.const(results[0][1], I64)
        copies = self._g.emit(node.op_type, inputs, attributes(node), results)
        for y, copy in zip(node.outputs, copies, strict=True):
            self._places[y], self._first[y, place] = place, copy
        return True

    def _follow(self, node: ir.Node, y: ir.Value) -> _Place | None:
        """Where the operands' positions are in a result, if all stay apart and in one place."""
        operator, found = OPERATORS[node.op_type], set[_Place | None]()
        for index, value in enumerate(node.inputs):
            if value is None or value not in self._places:
                continue
            axis, within = self._places[value]
            if node.op_type == "Reshape":
                return self._place_of(within * math.prod(dims(value)[axis + 1 :]), dims(y))
            if node.op_type == "Slice" and axis in static_numbers(operands(node)[3]):
                return None
            moved = operator.axes(node, index, axis, y)
            if moved is None or moved == MIXED or dims(y)[moved] != dims(value)[axis]:
                return None
            found.add(_Place(moved, within))
        return found.pop() if len(found) == 1 and operator.pure else None

    def _place_of(self, stride: int, shape: Dims) -> _Place | None:
        for axis, size in enumerate(shape):
            within, rest = divmod(stride, math.prod(shape[axis + 1 :]))
            if not rest and size % (within * self._count) == 0:
                return _Place(axis, within)
        return None

    def _narrow_operands(self, node: ir.Node, place: _Place) -> list[ir.Value | None] | None:
        """An operand that does not come from the input, as a mask, may have the positions too."""
        operator, y = OPERATORS[node.op_type], node.outputs[0]
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(node.inputs):
            if value is None or operator.role(index) in (STATIC_INTS, STATIC_FLOATS):
                inputs.append(value and self._whole[value])
            elif value in self._places:
                inputs.append(self._at_first(value, self._places[value]))
            else:
                long = [axis for axis, size in enumerate(dims(value)) if size > 1]
                along = [axis for axis in long if operator.axes(node, index, axis, y) == place.axis]
                if not along:
                    inputs.append(self._whole[value])
                elif dims(value)[along[0]] == dims(y)[place.axis]:
                    inputs.append(self._at_first(value, _Place(along[0], place.within)))
                else:
                    return None
        return inputs

    def _narrow_shape(self, value: ir.Value, place: _Place) -> Dims:
        return with_axis(dims(value), place.axis, dims(value)[place.axis] // self._count)

    def _unmerged_shape(self, value: ir.Value, place: _Place, count: int) -> Dims:
        """What comes before the positions, `count` of them, and what comes after."""
        after = place.within * math.prod(dims(value)[place.axis + 1 :])
        return math.prod(dims(value)) // (after * self._count), count, after

    def _at_first(self, value: ir.Value, place: _Place) -> ir.Value:
        if (value, place) not in self._first:
            g = self._g
            shape = self._unmerged_shape(value, place, self._count)
            first = g.slice(g.reshape(self._whole[value], shape), {1: slice(0, 1)})
            self._first[value, place] = g.reshape(first, self._narrow_shape(value, place))
        return self._first[value, place]

    def _at_full_size(self, value: ir.Value) -> ir.Value:
        if value not in self._whole:
            g, place = self._g, self._places[value]
            first = g.reshape(self._first[value, place], self._unmerged_shape(value, place, 1))
            repeated = g.expand(first, self._unmerged_shape(value, place, self._count))
            self._whole[value] = g.reshape(repeated, dims(value))
        return self._whole[value]


def _copy(value: ir.Value) -> ir.Value:
    copy = new_value(dtype(value), dims(value), value.name)
    copy.const_value = value.const_value
    marks.copy_marks(value, copy)
    return copy
