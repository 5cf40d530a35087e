"""The questions that fusions ask of a graph, and the bookkeeping that they share."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import constant, is_pinned, operands, origins


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in op_types else None


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads a value, if no other does and the graph does not return it."""
    uses = value.uses()
    if value.is_graph_output() or len(uses) > 2:  # x * x reads twice
        return None
    readers = {use.node for use in uses}
    return readers.pop() if len(readers) == 1 else None


def private(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The producer of a value, if it is one of these and would vanish with its reader."""
    node = made_by(value, *op_types)
    return node if node is not None and sole_reader(value) is not None else None


def reshaped_private(value: ir.Value, op_type: str) -> list[ir.Node]:
    """A private producer, then the Reshape between it and `value` if there is one; or nothing."""
    reshape = private(value, "Reshape")
    node = private(value if reshape is None else operands(reshape)[0], op_type)
    if node is None:
        return []
    return [node] if reshape is None else [node, reshape]


def is_closed(inner: Sequence[ir.Node], root: ir.Node) -> bool:
    """Whether the results of `inner` reach the rest of the graph only through `root`."""
    pattern = {*inner, root}
    return not any(
        value.is_graph_output() or any(use.node not in pattern for use in value.uses())
        for node in inner
        for value in node.outputs
    )


def both_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    a, b = operands(node)
    return [(a, b), (b, a)]


def uniform(value: ir.Value) -> float | None:
    """The one number that fills a constant."""
    data = constant(value)
    if data is None or data.size == 0:
        return None
    if not marks.UNIFORM.is_on(value):  # a large mask may be asked about once for each layer
        distinct = data[tuple(slice(None if step else 1) for step in data.strides)]
        first = distinct.flat[0]
        same = first == distinct.flat[-1] and (distinct == first).all()
        marks.UNIFORM.set(value, first.item() if same else None)
    return marks.UNIFORM.get(value)


def stand_for(g: Builder, nodes: Sequence[ir.Node], op_type: str | None = None) -> None:
    """What `g` makes next replaces `nodes`, the most telling first.

    With `op_type` it is also known as that operator, whichever way the source spelled it.
    """
    found = [origin for node in nodes for origin in origins(node)]
    if op_type is not None:
        found.append(Origin(found[0].name, op_type))
    g.origins = tuple(dict.fromkeys(found))
    g.pinned = any(map(is_pinned, nodes))
