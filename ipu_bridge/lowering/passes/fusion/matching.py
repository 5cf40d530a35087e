"""The questions that fusions ask of a graph, and the bookkeeping that they share."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import constant, is_pinned, operands, origins


def made_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The producer of a value, if it is one of these operators."""
    node = value.producer()
    return node if node is not None and node.op_type in op_types else None


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads a value, if no other does and the graph does not return it."""
    uses = value.uses()
    if value.is_graph_output() or len(uses) > 2:  # x * x reads twice
        return None
    readers = {use.node for use in uses}
    return readers.pop() if len(readers) == 1 else None


def single_use_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The producer of a value, if it is one of these operators and has only one reader."""
    node = made_by(value, *op_types)
    return node if node is not None and sole_reader(value) is not None else None


def producer_behind_reshape(value: ir.Value, op_type: str) -> list[ir.Node]:
    """Like `single_use_producer`, but looking through one Reshape.

    Returns the producer followed by the Reshape if there is one, or an empty list.
    """
    reshape = single_use_producer(value, "Reshape")
    node = single_use_producer(value if reshape is None else operands(reshape)[0], op_type)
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


def operand_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a node, and the same swapped unless that changes the result."""
    a, b = operands(node)
    return [(a, b)] if node.op_type in ("Sub", "Div") else [(a, b), (b, a)]


def uniform(value: ir.Value) -> float | None:
    """The one number that fills a constant."""
    data = constant(value)
    if data is None or data.size == 0:
        return None
    if not marks.UNIFORM.is_on(value):  # a large mask may be asked about once for each layer
        distinct = unrepeated(data)
        first = distinct.flat[0]
        same = first == distinct.flat[-1] and (distinct == first).all()
        marks.UNIFORM.set(value, first.item() if same else None)
    return marks.UNIFORM.get(value)


def inherit_origins(g: Builder, nodes: Sequence[ir.Node], op_type: str | None = None) -> None:
    """Give the next nodes that `g` makes the origins and pinning of `nodes`.

    Errors and reports name the first of `nodes`. With `op_type`, `keep_fp32` also matches the new
    nodes as that operator, however the source wrote it.
    """
    found = [origin for node in nodes for origin in origins(node)]
    if op_type is not None:
        found.append(Origin(found[0].name, op_type))
    g.origins = tuple(dict.fromkeys(found))
    g.pinned = any(map(is_pinned, nodes))
