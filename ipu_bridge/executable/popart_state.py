"""State as PopART's variables, which a copy replaces after each micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I32, Array, Dims, DType
from ipu_bridge.dialect.operators import GRAPHCORE
from ipu_bridge.dialect.values import dims, dtype, new_constant, new_value, onnx_code

_PLACEMENT = ("__ipu_number", "__pipeline_stage")
_GRAPHCORE_OPERATORS = ("CopyVarUpdate", "Detach")
# A training session takes only float variables. So there an int32 is held as its two digits to
# this base, along a new first axis. Float32 holds both exactly.
_BASE = 2**16


def as_digits(integers: Array) -> Array:
    low = np.fmod(integers, _BASE)
    return np.stack([(integers - low) // _BASE, low]).astype(F32)


def from_digits(digits: Array) -> Array:
    high, low = digits.astype(I32)
    return np.asarray(high * _BASE + low)


def add_variable(graph: ir.Graph, variable: ir.Value, update: ir.Value, data: Array) -> None:
    """Make `variable` an initializer that holds `data`, and that `update` replaces."""
    variable.const_value = ir.Tensor(data, name=variable.name)
    graph.register_initializer(variable)
    # The copy must run on the IPU where the variable is first read, which is where it lives.
    home = _Writer(
        graph, f"{variable.name}/new", _first_reader(graph, variable) or update.producer()
    )
    home.op("CopyVarUpdate", [variable, update])


def add_variable_in_training(graph: ir.Graph, old: ir.Value, new: ir.Value, data: Array) -> None:
    """As `add_variable`, in a graph that PopART differentiates."""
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
    add_variable(graph, variable, new, data)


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
