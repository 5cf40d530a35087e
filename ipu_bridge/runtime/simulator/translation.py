"""Write a dialect graph as one that has the IPU's behaviour in ONNX Runtime's arithmetic.

ONNX Runtime computes half precision in float32 and does not round between operators. So here
every half tensor is held as float32, and each result is saturated and rounded explicitly.
The kernels that round more than once are in `kernels`.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge import _native
from ipu_bridge.base.dtypes import F16, F32, F64, I32, I64, Array, DType
from ipu_bridge.dialect.loops import body_of, carried_count, may_end_early
from ipu_bridge.dialect.marks import WideOperation
from ipu_bridge.dialect.meanings import write_standard
from ipu_bridge.dialect.operators import DATA, INDICES, MATRIX_PRODUCTS, OPERATORS, operators_where
from ipu_bridge.dialect.operators.record import FLOATS
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    dtype,
    onnx_code,
    operands,
    origins,
    stored,
)
from ipu_bridge.errors import DeviceError, StoppedOnData
from ipu_bridge.runtime.simulator import kernels
from ipu_bridge.runtime.simulator.overflow import can_overflow
from ipu_bridge.runtime.simulator.watch import Rounding

_CARRY_INFINITY = operators_where(lambda operator: operator.carries_infinity)


def device_error(action: str, error: Exception) -> DeviceError:
    text = str(error)
    if found := re.search(r"Name:'v\d+:(.*?)' Status Message: (.*)", text, re.DOTALL):
        label, cause = found.groups()
        if re.search("out of data bounds|out of range|invalid indice", cause, re.IGNORECASE):
            cause = "an index is outside its axis. An IPU would give arbitrary values there."
        return StoppedOnData(f"The simulator stopped at {label}: {cause}")
    return DeviceError(f"The simulator cannot {action} the graph: {text}")


class Translation:
    """Writes a dialect graph, node by node, as the standard graph that behaves like it."""

    def __init__(self, rounding: Rounding | None = None) -> None:
        self._rounding = rounding or Rounding()
        self.out = self._rounding.out
        self._names: dict[ir.Value, str] = {}
        self._maybe_infinite: set[ir.Value] = set()
        # Those that are still to be watched, with their operands.
        self.wide_operations: list[tuple[WideOperation, list[ir.Value | Array]]] = []

    def input(self, value: ir.Value) -> str:
        name = self.out.input(dtype(value), dims(value))
        self._names[value] = self.out.cast(name, F32) if dtype(value) == F16 else name
        self._maybe_infinite.add(value)
        return name

    def fed_constant(self, value: ir.Value) -> str:
        """An input that is given a constant's `held` array at each run, so that none is copied."""
        self._names[value] = self.out.input(held_as(dtype(value)), dims(value))
        return self._names[value]

    def known(self, value: ir.Value, data: Array) -> None:
        """Write a node's result as a constant, in place of the node."""
        self._names[value] = self.out.constant(held(data))

    def fed_transposed(self, value: ir.Value) -> str | None:
        """As `fed_constant`, for the transpose of a matrix, if that is faster."""
        return None

    def output(self, value: ir.Value) -> str:
        name = self._name(value)
        name = self.out.cast(name, F16) if dtype(value) == F16 else name
        return self.out.output(name, dtype(value), dims(value))

    def node(self, node: ir.Node) -> None:
        origin, operator = origins(node)[0], OPERATORS[node.op_type]
        self.out.label = f"{origin.op_type} {origin.name!r}"
        inputs = ["" if value is None else self._name(value) for value in node.inputs]
        if node.op_type == "Loop":
            self._loop(node, inputs)
            return
        for index, value in enumerate(node.inputs):
            if value is not None and operator.role(index) == INDICES and constant(value) is None:
                inputs[index] = self._refusing_negatives(inputs[index])
        attrs = attributes(node)
        if node.op_type == "Cast":
            attrs["to"] = onnx_code(held_as(dtype(node.outputs[0])))
        steps = self._in_steps(node, inputs)
        results = steps or self._arithmetic(node, inputs, attrs)
        for value, name in zip(node.outputs, results, strict=False):
            if dtype(value).kind == "f" and self._may_give_infinity(node):
                self._maybe_infinite.add(value)
            rounds = dtype(value) == F16 and not operator.exact and not steps
            self._names[value] = self._rounded(name, node, value) if rounds else name
            if dtype(value) == F16:
                self._rounding.written(value, self._names[value])

    def _in_steps(self, node: ir.Node, inputs: list[str]) -> list[str] | None:
        return kernels.in_steps(self._rounding, node, inputs, self._may_give_infinity(node))

    def _loop(self, node: ir.Node, inputs: list[str]) -> None:
        """What is measured in the body is carried from trip to trip, to be seen outside."""
        out, body, own = self.out, body_of(node), 2 + carried_count(node)
        earlier, measured = self._rounding.measurements(), list[str]()

        def write_body(names: list[str]) -> tuple[list[str], list[str]]:
            given = [out.cast(names[0], I32), *names[1:], *inputs[own:]]
            self._names.update(zip(body.inputs, given, strict=True))
            self._maybe_infinite.update(body.inputs)
            self._rounding.expect_body(list(body))
            for inner in body:
                self.node(inner)
            self.watch_wide_operations(body)
            joined, zeros = [], []
            for name, (join, element, shape) in self._rounding.measurements().items():
                if name not in earlier:
                    measured.append(name)
                    joined.append(out.op(join, out.body_input(element, shape), name))
                    zeros.append(out.constant(np.zeros(shape, element)))
            results = list(map(self._name, body.outputs))
            return [*results[: own - 1], *joined, *results[own - 1 :]], zeros

        types = [(I64, ()), *((held_as(dtype(v)), dims(v)) for v in body.inputs[1:own])]
        results = out.loop([out.cast(inputs[0], I64), *inputs[1:own]], types, write_body)
        self._rounding.rename({name: results.pop(own - 2) for name in measured})
        for index, (value, name) in enumerate(zip(node.outputs, results, strict=True)):
            is_short_stack = index >= own - 2 and may_end_early(node)
            self._names[value] = self._filled_up(name, value) if is_short_stack else name
        self._maybe_infinite.update(node.outputs)

    def _filled_up(self, stack: str, value: ir.Value) -> str:
        """PopART's stack has a row for every trip, whether or not it was taken."""
        out, zeros = self.out, np.zeros(math.prod(dims(value)), held_as(dtype(value)))
        long = out.op("Concat", out.reshape(stack, [-1]), out.constant(zeros), axis=0)
        cut = out.op("Slice", long, out.ints([0]), out.ints([zeros.size]))
        return out.reshape(cut, dims(value))

    def watch_wide_operations(self, body: ir.Graph | None) -> None:
        """Watch the operations in a loop's body, or with None, all that remain."""
        remaining = []
        for operation, given in self.wide_operations:
            if body is None or any(isinstance(x, ir.Value) and x.graph is body for x in given):
                exact = self._exact_result(operation, given)
                self._rounding.must_fit(operation.layer, exact, np.dtype(operation.dtype))
            else:
                remaining.append((operation, given))
        self.wide_operations = remaining

    def _exact_result(self, operation: WideOperation, given: Sequence[ir.Value | Array]) -> str:
        """The result of a 64-bit integer operation in float64, where it does not wrap around."""
        out, role = self.out, OPERATORS[operation.op_type].role
        out.label = f"{operation.layer.op_type} {operation.layer.name!r}"
        names = [self._name(x) if isinstance(x, ir.Value) else out.constant(x) for x in given]
        inputs = [out.cast(name, F64) if role(i) == DATA else name for i, name in enumerate(names)]
        if operation.op_type == "Cast":
            # No width has an integer for infinity. T5 casts the logarithm of 0, and discards it.
            return out.op("Where", out.op("IsInf", inputs[0]), out.constant(0, F64), inputs[0])
        if operation.op_type in MATRIX_PRODUCTS:
            # This rewrite crashes the process on a shared Transpose before the Cast.
            out.unwanted_rewrites.append("MatmulTransposeFusion")
        shapes = [operation.shape]
        return write_standard(out, operation.op_type, inputs, operation.attributes, shapes)[0]

    def _arithmetic(self, node: ir.Node, inputs: list[str], attrs: dict[str, Any]) -> list[str]:
        """int32 wraps around, also where ONNX Runtime's does not."""
        out, shapes = self.out, [dims(value) for value in node.outputs]

        def in_int64(*names: str) -> str:
            wide = [out.cast(name, I64) for name in names]
            return out.cast(write_standard(out, node.op_type, wide, attrs, shapes)[0], I32)

        if node.op_type == "Cast" and {dtype(operands(node)[0]), dtype(node.outputs[0])} <= FLOATS:
            # Both are held as float32, and ONNX Runtime can break a graph as it drops such a Cast.
            return inputs
        is_int32 = dtype(node.outputs[0]) == I32
        if is_int32 and node.op_type == "Mod" and not attrs.get("fmod"):
            # PopART adds the divisor to the truncated remainder, and that sum can wrap around.
            attrs = {"fmod": 1}
            return [in_int64(out.op("Add", in_int64(*inputs), inputs[1]), inputs[1])]
        if is_int32 and node.op_type in ("Div", "Mod"):
            # The lowest int32 divided by -1 would trap the host's processor.
            return [in_int64(*inputs)]
        if is_int32 and node.op_type == "ReduceSum":
            # ONNX Runtime sums in doubles and saturates. Sums of 16-bit halves stay exact.
            base = out.constant(2**16, I32)
            high = out.op("Div", inputs[0], base)
            low = out.op("Sub", inputs[0], out.op("Mul", high, base))
            return [out.op("Add", out.op("Mul", in_int64(high), base), in_int64(low))]
        return write_standard(out, node.op_type, inputs, attrs, shapes)

    def _name(self, value: ir.Value) -> str:
        if value not in self._names:
            self._names[value] = self.out.constant(held(stored(value)))
        return self._names[value]

    def _refusing_negatives(self, indices: str) -> str:
        """ONNX Runtime would wrap a negative index. PopART does not, so make it an error."""
        negative = self.out.op("Less", indices, self.out.constant(0, I32))
        return self.out.op("Where", negative, self.out.constant(np.iinfo(I32).max, I32), indices)

    def _may_give_infinity(self, node: ir.Node) -> bool:
        """Whether an infinite result can be a true one, and not an overflow."""
        if node.op_type not in _CARRY_INFINITY:
            return False
        last = constant(node.inputs[-1])
        if node.op_type in ("Log", "Log1p", "Reciprocal", "Asinh", "Atanh"):
            return True
        if node.op_type == "Div" and (last is None or not last.all()):
            return True
        if node.op_type == "Pow" and (last is None or (last < 0).any()):
            return True
        return any(map(self._is_maybe_infinite, operands(node)))

    def _is_maybe_infinite(self, value: ir.Value) -> bool:
        data = constant(value)
        if data is None or data.dtype.kind != "f":
            return dtype(value).kind == "f" and value in self._maybe_infinite
        return data.size > 0 and bool(np.isinf(data).any())

    def _rounded(self, name: str, node: ir.Node, value: ir.Value) -> str:
        if not can_overflow(node):
            return self._rounding.rounded(name)
        infinite = functools.partial(self._truly_infinite, name, node)
        may_be_infinite = value in self._maybe_infinite
        return self._rounding.saturated(node, name, infinite if may_be_infinite else None)

    def _truly_infinite(self, name: str, node: ir.Node) -> str:
        """Some operators can overflow even float32 on finite operands; that saturates too."""
        out, x = self.out, self._name(operands(node)[0])
        infinite = out.op("IsInf", name)
        if node.op_type in ("Exp", "Expm1"):
            return out.op("And", infinite, out.op("IsInf", x))
        if node.op_type == "Pow":
            pole = out.op("Or", out.op("IsInf", x), out.op("Equal", x, out.constant(0, F32)))
            return out.op("And", infinite, pole)
        return infinite


def held(data: Any) -> Array:
    """A constant as the simulator holds it: dense, and in float32 if it is half."""
    return _native.IArray(data).astype(held_as(data.dtype)).numpy()


def held_as(element: DType) -> DType:
    return F32 if element == F16 else element
