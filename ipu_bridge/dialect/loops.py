"""The parts of a dialect Loop, and its form in an ONNX file.

Its operands are a constant number of trips, the first condition, the carried values and the
captured values. Its body takes the trip's number in place of the first, and gives the next
condition, the carried values and the rows of the stacked results.

ONNX lets a body read outer values by name. Here they are operands, counted by the attribute
`captured`, so that whatever walks a graph sees all that a Loop depends on. The body's constants
become initializers of the outermost graph, since PopART loads no others.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from ipu_bridge.dialect.values import scalar


def body_of(loop: ir.Node) -> ir.Graph:
    return loop.attributes["body"].as_graph()


def most_trips(loop: ir.Node) -> int:
    return int(scalar(loop.inputs[0]) or 0)


def carried_count(loop: ir.Node) -> int:
    return len(loop.inputs) - 2 - (loop.attributes.get_int("captured") or 0)


def carried_pairs(loop: ir.Node) -> dict[ir.Value, ir.Value]:
    """Each carried input of the body, with the output that replaces it."""
    body, count = body_of(loop), carried_count(loop)
    return dict(zip(body.inputs[2 : 2 + count], body.outputs[1 : 1 + count], strict=True))


def may_end_early(loop: ir.Node) -> bool:
    body = body_of(loop)
    condition: ir.Value | None = body.outputs[0]
    while condition and (node := condition.producer()) and node.op_type == "Identity":
        condition = node.inputs[0]
    return condition is not body.inputs[1] or not scalar(loop.inputs[1])


def bodies_in(node: ir.Node) -> list[ir.Graph]:
    """A Loop's body and the bodies inside it. Other nodes have none."""
    return list(with_bodies(body_of(node))) if node.op_type == "Loop" else []


def with_bodies(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph, then the bodies of its loops at every depth."""
    yield graph
    for node in graph:
        if node.op_type == "Loop":
            yield from with_bodies(body_of(node))


def capture_by_name(graph: onnx.GraphProto, outer: Mapping[str, str] | None = None) -> None:
    """Give a serialized dialect graph's loops ONNX's form. `outer` renames captured values."""
    for node in graph.node:
        if outer:
            node.input[:] = [outer.get(name, name) for name in node.input]
        if node.op_type != "Loop":
            continue
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "captured" in attributes:
            body, own = attributes["body"].g, len(node.input) - attributes["captured"].i
            inner = [value.name for value in body.input[own:]]
            capture_by_name(body, dict(zip(inner, node.input[own:], strict=True)))
            del node.input[own:], body.input[own:]
            node.attribute.remove(attributes["captured"])
