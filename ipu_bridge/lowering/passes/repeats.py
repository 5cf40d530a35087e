"""Store a large constant that only repeats itself once, and broadcast it on the device."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.shapes import broadcast
from ipu_bridge.dialect.values import (
    constant,
    dims,
    dtype,
    layout,
    nbytes,
    new_absent,
    operands,
    source_names,
)

_MIN_BYTES = 2**16  # for a smaller constant, an Expand costs more than it saves
_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Div"})


def shrink_repeated_constants(graph: ir.Graph) -> None:
    rewrite(graph, _shrink_operands)
    for index, value in enumerate(graph.outputs):
        g = Builder(graph, [Origin(next(iter(source_names(value)), ""), "Expand")])
        if (core := _repeated_part(g, value)) is not None:
            graph.outputs[index] = _expanded(g, core, value)


def _shrink_operands(g: Builder, node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None and (core := _repeated_part(g, value)) is not None:
            suffices = _broadcasts_by_itself(node, index, core)
            node.replace_input_with(index, core if suffices else _expanded(g, core, value))


def _repeated_part(g: Builder, value: ir.Value) -> ir.Value | None:
    """The repeated part of a large constant, or None if it is small or does not repeat."""
    place = layout(value)
    if place is None or nbytes(value) <= _MIN_BYTES:
        return None
    shape = tuple(
        size if step else 1 for size, step in zip(dims(value), place.strides, strict=True)
    )
    if shape == dims(value):
        return None
    if (data := constant(value)) is not None:
        return g.const(unrepeated(data))
    return new_absent(AbsentTensor(dtype(value), shape, place))


def _expanded(g: Builder, core: ir.Value, value: ir.Value) -> ir.Value:
    inputs = [core, g.const(dims(value), I64)]
    return g.emit("Expand", inputs, {}, [(dtype(core), dims(value))])[0]


def _broadcasts_by_itself(node: ir.Node, index: int, core: ir.Value) -> bool:
    if node.op_type not in _BROADCASTING:
        return False
    return broadcast(dims(core), dims(operands(node)[1 - index])) == dims(node.outputs[0])
