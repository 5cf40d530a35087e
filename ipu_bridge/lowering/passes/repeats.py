"""Store a large constant that only repeats itself once, and broadcast it on the device."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64, Array
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.shapes import broadcast
from ipu_bridge.dialect.values import constant, dims, operands, source_names

_MIN_BYTES = 2**16  # for a smaller constant, an Expand costs more than it saves
_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Div"})


def shrink_repeated_constants(graph: ir.Graph) -> None:
    rewrite(graph, _shrink_operands)
    for index, value in enumerate(graph.outputs):
        if (core := _repeated_part(value)) is not None:
            g = Builder(graph, [Origin(next(iter(source_names(value)), ""), "Expand")])
            graph.outputs[index] = _expanded(g, core, value)


def _shrink_operands(g: Builder, node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None and (core := _repeated_part(value)) is not None:
            suffices = _broadcasts_by_itself(node, index, core)
            node.replace_input_with(index, g.const(core) if suffices else _expanded(g, core, value))


def _repeated_part(value: ir.Value) -> Array | None:
    """The repeated part of a large constant, or None if it is small or does not repeat."""
    data = constant(value)
    if data is None or data.nbytes <= _MIN_BYTES:
        return None
    core = unrepeated(data)
    return core if core.size < data.size else None


def _expanded(g: Builder, core: Array, value: ir.Value) -> ir.Value:
    inputs = [g.const(core), g.const(dims(value), I64)]
    return g.emit("Expand", inputs, {}, [(core.dtype, dims(value))])[0]


def _broadcasts_by_itself(node: ir.Node, index: int, core: Array) -> bool:
    if node.op_type not in _BROADCASTING:
        return False
    return broadcast(core.shape, dims(operands(node)[1 - index])) == dims(node.outputs[0])
