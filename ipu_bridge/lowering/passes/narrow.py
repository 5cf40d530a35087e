"""Narrow int64, uint64 and float64 to the device's 32 bits, operand by operand.

Operands that PopART only reads while building (shapes, axes, k) stay int64, as ONNX demands.
"""

from __future__ import annotations

import logging

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.doubles import lost_in_float32
from ipu_bridge.base.dtypes import F32, F64, I32, I64, NARROWER, U64
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.broadcasts import converted, unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import (
    DATA,
    INDICES,
    OPERATORS,
    POSITION_OUTPUTS,
    STATIC_FLOATS,
    STATIC_INTS,
)
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import (
    absent,
    attributes,
    constant,
    dtype,
    is_constant,
    new_absent,
    onnx_code,
    operands,
    retype,
    source_names,
    stored,
)
from ipu_bridge.dialect.wide import MAY_WRAP, record_wide_operation
from ipu_bridge.errors import CompileError, InputError, Problem, Refusal

_log = logging.getLogger("ipu_bridge")


def narrow(graph: ir.Graph) -> None:
    results = (value for node in graph for value in node.outputs)
    if any(dtype(value) == F64 for value in (*graph.inputs, *graph.outputs, *results)):
        _log.info("The device has no float64, so the model computes in float32 instead.")
    for value in graph.inputs:
        retype(value, NARROWER.get(dtype(value), dtype(value)))
    narrowing = _Narrowing()
    rewrite(graph, narrowing.node)
    for index, value in enumerate(graph.outputs):
        if is_constant(value):
            try:
                graph.outputs[index] = narrowing.constant(Builder(graph), value)
            except Refusal as refusal:
                name = next(iter(source_names(value)), "")
                problem = Problem(name, "output", refusal.cause, refusal.way_out)
                raise CompileError([problem]) from None
    if narrowing.losses:
        _log.warning(
            "The device has no float64, and float32 changes %s by up to %.3g. Compute that part on "
            "the host.",
            *narrowing.losses[0],
        )
    rewrite(graph, _cast_positions)


class _Narrowing:
    """Narrows nodes and their constants. A shared constant is converted once."""

    def __init__(self) -> None:
        self._done: dict[ir.Value, ir.Value] = {}
        self.losses: list[tuple[str, float]] = []  # a float64 constant, and how far it moved

    def constant(self, g: Builder, value: ir.Value) -> ir.Value:
        wide, tensor = stored(value), absent(value)
        if tensor is not None and dtype(value) in NARROWER and value not in self._done:
            self._done[value] = new_absent(tensor.as_type(NARROWER[dtype(value)]), value.name)
        if wide is not None and dtype(value) in NARROWER and value not in self._done:
            element = NARROWER[dtype(value)]
            try:
                data = converted(wide, element)
            except InputError as error:
                raise Refusal(
                    f"a constant does not fit the device's {element} ({str(error).rstrip('.')})",
                    "Compute that part on the host, or export it with smaller numbers.",
                ) from None
            if wide.dtype == F64 and (lost := lost_in_float32(unrepeated(wide))):
                reader = (
                    f"{g.origins[0].op_type} {g.origins[0].name!r}" if g.origins else "an output"
                )
                self.losses.append((f"a constant of {reader}", lost))
            self._done[value] = g.const(data, name=value.name)
            marks.copy_marks(value, self._done[value])
        return self._done.get(value, value)

    def node(self, g: Builder, node: ir.Node) -> ir.Value | None:
        operator = OPERATORS[node.op_type]
        is_wide = dtype(node.outputs[0]) in (I64, U64)
        for value in node.outputs:
            retype(value, NARROWER.get(dtype(value), dtype(value)))
        for index, operand in enumerate(node.inputs):
            role = operator.role(index)
            if operand is None or role in (STATIC_INTS, STATIC_FLOATS):
                continue
            if role == DATA and node.op_type in ("Max", "Min"):
                operand = _clamped_bound(g, operand, node.op_type)
            if operand.const_value is not None:
                operand = self.constant(g, operand)
            operand = g.cast(operand, I32) if role == INDICES else operand
            if operand is not node.inputs[index]:
                node.replace_input_with(index, operand)
        if node.op_type == "Cast":
            x, element = node.inputs[0], dtype(node.outputs[0])
            node.attributes["to"] = ir.AttrInt64("to", onnx_code(element))
            if x is not None and dtype(x) == element:
                return x
        if is_wide and _may_wrap(node):
            record_wide_operation(g.graph, node)
        return None


def _may_wrap(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return not np.can_cast(dtype(operands(node)[0]), dtype(node.outputs[0]))
    return node.op_type in MAY_WRAP


def _clamped_bound(g: Builder, value: ir.Value, op_type: str) -> ir.Value:
    """Clamp a 64-bit bound of Max or Min to 32 bits.

    Exporters write "no bound" as the largest 64-bit number, and the largest 32-bit number has the
    same effect.
    """
    data = constant(value)
    if data is None or data.dtype not in (I64, F64) or data.size != 1:
        return value
    limits = np.iinfo(I32) if data.dtype == I64 else np.finfo(F32)
    if np.isinf(data).any():
        return value
    bound = np.maximum(data, limits.min) if op_type == "Max" else np.minimum(data, limits.max)
    return g.const(bound, data.dtype)


def _cast_positions(g: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Cast the int64 indices from ArgMax, ArgMin, TopK and Sort to int32."""
    if node.op_type not in POSITION_OUTPUTS:
        return None
    results = g.multi(node.op_type, *node.inputs, **attributes(node))
    return [g.cast(value, I32) if dtype(value) == I64 else value for value in results]
