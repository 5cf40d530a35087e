"""State as PopART's variables, which a copy replaces in each micro-batch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32, I32, I64, Array, Dims, DType
from ipu_bridge.dialect.operators import GRAPHCORE
from ipu_bridge.dialect.rewrite import remove_if_dead
from ipu_bridge.dialect.state_updates import cache_write, is_unchanged, writes_whole_rows
from ipu_bridge.dialect.values import (
    attributes,
    dims,
    dtype,
    new_constant,
    new_value,
    onnx_code,
    operands,
)

_PLACEMENT = ("__ipu_number", "__pipeline_stage")
_GRAPHCORE_OPERATORS = ("CopyVarUpdate", "Detach", "ScatterReduce")
# A training session takes only float variables. So there an int32 is held as its two digits to
# this base, along a new first axis. Float32 holds both exactly.
_BASE = 2**16


def as_digits(integers: Array) -> Array:
    low = np.fmod(integers, _BASE)
    return np.stack([(integers - low) // _BASE, low]).astype(F32)


def from_digits(digits: Array) -> Array:
    high, low = digits.astype(I32)
    return np.asarray(high * _BASE + low)


class Variables:
    """Adds the variables of a graph that does not train."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._row_numbers: dict[Hashable, ir.Value] = {}

    def add(self, variable: ir.Value, update: ir.Value, data: Array) -> None:
        """Make `variable` an initializer that holds `data`, and that `update` replaces."""
        _hold(self._graph, variable, data)
        if scatter := cache_write(variable, update):
            replaced = self._replace_at_once(variable, scatter)
            self._graph.outputs.append(replaced)  # so that the update does not count as dead
            _remove_unread(update)
            _remove_unread(scatter.outputs[0])
            self._graph.outputs.pop()
        elif is_unchanged(variable, update):
            _remove_unread(update)
        else:
            _replace_at_the_end(self._graph, variable, update)

    def _replace_at_once(self, variable: ir.Value, scatter: ir.Node) -> ir.Value:
        """Later nodes read the result of the variable's update, which is the variable itself.

        No scatter of PopART's works in place, and it delays an update that nothing waits for. So
        every new cache would otherwise stay alive beside the old one, to the end of the step.
        """
        g = _Writer(self._graph, f"{variable.name}/new", scatter, is_before=True)
        x, indices, updates = operands(scatter)
        # ScatterElements looks up each element on its own, but ScatterReduce refuses a lone index.
        if writes_whole_rows(scatter) and math.prod(dims(indices)[:-1]) > 1:
            rows, width = math.prod(dims(x)[:-1]), dims(x)[-1]
            numbers, table = self._rows_of(g, scatter), g.reshape(x, (rows, width))
            inputs = [g.reshape(updates, (*dims(numbers), width)), numbers, table]
            how: dict[str, Any] = {"axis": 0, "axis_size": rows, "reduction": "none"}
            new = g.op("ScatterReduce", inputs, shape=dims(table), **how)
        else:
            new = g.op("ScatterElements", [x, indices, updates], **attributes(scatter))
        replaced = g.op("CopyVarUpdate", [variable, g.reshape(new, dims(variable))])
        result, view = scatter.outputs[0], g.reshape(replaced, dims(x))
        result.replace_all_uses_with(view, replace_graph_outputs=True)
        view.name = result.name
        return replaced

    def _rows_of(self, g: _Writer, scatter: ir.Node) -> ir.Value:
        """The number of each row that is written. An index out of range stays out of range."""
        (x, indices, _), axis = operands(scatter), attributes(scatter)["axis"]
        key = (indices, dims(x), axis, scatter.attributes.get_int("__ipu_number"))
        if (known := self._row_numbers.get(key)) and _comes_before(known.producer(), scatter):
            return known
        outer, written = dims(x)[:-1], dims(indices)[:-1]
        first_column = [g.constant(np.array([n], I64)) for n in (0, 1, len(outer))]
        positions = g.op("Slice", [indices, *first_column], shape=(*written, 1))
        positions = g.reshape(positions, (math.prod(written),))

        def with_constant(op_type: str, x: ir.Value, data: Any, element: DType = I32) -> ir.Value:
            return g.op(op_type, [x, g.constant(np.array(data, I32))], element)

        coordinates = np.indices(written).reshape(len(outer), -1)
        coordinates[axis] = 0
        offsets = with_constant("Mul", positions, math.prod(outer[axis + 1 :]))
        numbers = with_constant("Add", offsets, np.ravel_multi_index(tuple(coordinates), outer))
        above = with_constant("Greater", positions, -1, BOOL)
        inside = g.op("And", [above, with_constant("Less", positions, outer[axis], BOOL)])
        end = g.constant(np.array(math.prod(outer), I32))
        self._row_numbers[key] = g.op("Where", [inside, numbers, end], I32)
        return self._row_numbers[key]


def _hold(graph: ir.Graph, variable: ir.Value, data: Array) -> None:
    variable.const_value = ir.Tensor(data, name=variable.name)
    graph.register_initializer(variable)


def _replace_at_the_end(graph: ir.Graph, variable: ir.Value, update: ir.Value) -> None:
    # The copy must run on the IPU where the variable is first read, which is where it lives.
    home = _Writer(
        graph, f"{variable.name}/new", _first_reader(graph, variable) or update.producer()
    )
    home.op("CopyVarUpdate", [variable, update])


def add_variable_in_training(graph: ir.Graph, old: ir.Value, new: ir.Value, data: Array) -> None:
    """As `Variables.add`, in a graph that PopART differentiates."""
    shape, is_integer = dims(old), dtype(old) == I32
    data = as_digits(data) if is_integer else data
    variable = new_value(data.dtype, data.shape, old.name)
    places = np.array([_BASE, 1], I32).reshape(2, *(1,) * len(shape))
    after = _Writer(graph, f"{old.name}/written", new.producer() or graph[0])
    if is_integer:
        new = after.op("Div", [new, after.constant(places)], shape=data.shape)
        new = after.op("Mod", [new, after.constant(np.array(_BASE, I32))], fmod=1)
        new = after.op("Cast", [new], F32, to=onnx_code(F32))
    else:
        # It could be a view of a weight, which PopART might update first. An Identity would be
        # removed, but this is not.
        new = after.op("Mul", [new, after.constant(np.ones((), data.dtype))])
    if reader := _first_reader(graph, old):
        before = _Writer(graph, f"{old.name}/read", reader, is_before=True)
        value = before.op("Detach", [variable])  # PopART trains whatever a gradient reaches
        if is_integer:
            value = before.op("Cast", [value], I32, to=onnx_code(I32))
            value = before.op("Mul", [value, before.constant(places)])
            value = before.op("ReduceSum", [value], shape=shape, axes=[0], keepdims=0)
        old.replace_all_uses_with(value)
    _hold(graph, variable, data)
    _replace_at_the_end(graph, variable, new)


def _remove_unread(value: ir.Value) -> None:
    if node := value.producer():
        remove_if_dead(node)


def _comes_before(node: ir.Node | None, other: ir.Node) -> bool:
    return next(each for each in other.graph or () if each in (node, other)) is node


def _first_reader(graph: ir.Graph, value: ir.Value) -> ir.Node | None:
    readers = set(value.consumers())
    return next((node for node in graph if node in readers), None)


class _Writer:
    """Adds nodes on the IPU of `neighbour`: at the graph's end, or else before that node."""

    def __init__(
        self, graph: ir.Graph, prefix: str, neighbour: ir.Node | None, is_before: bool = False
    ) -> None:
        self._graph, self._prefix, self._count = graph, prefix, 0
        self._next = neighbour if is_before else None
        attributes = neighbour.attributes.items() if neighbour else ()
        self._placement = {name: a.value for name, a in attributes if name in _PLACEMENT}

    def op(
        self,
        op_type: str,
        operands: Sequence[ir.Value],
        element: DType | None = None,
        shape: Dims | None = None,
        **attrs: Any,
    ) -> ir.Value:
        """The result is like the first operand, unless `element` or `shape` is given."""
        element = dtype(operands[0]) if element is None else element
        result = self._value(element, dims(operands[0]) if shape is None else shape)
        domain = GRAPHCORE if op_type in _GRAPHCORE_OPERATORS else ""
        attrs |= self._placement
        self._add(ir.node(op_type, operands, attrs, domain=domain, outputs=[result]))
        return result

    def reshape(self, x: ir.Value, shape: Dims) -> ir.Value:
        if dims(x) == shape:
            return x
        return self.op("Reshape", [x, self.constant(np.array(shape, I64))], shape=shape)

    def constant(self, data: Array) -> ir.Value:
        result = self._value(data.dtype, data.shape)
        tensor = new_constant(data).const_value
        self._add(ir.node("Constant", [], {"value": tensor}, outputs=[result]))
        return result

    def _value(self, element: DType, shape: Dims) -> ir.Value:
        self._count += 1
        return new_value(element, shape, f"{self._prefix}{self._count}")

    def _add(self, node: ir.Node) -> None:
        if self._next:
            self._graph.insert_before(self._next, node)
        else:
            self._graph.append(node)
