"""Questions about which nodes and values depend on which."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    kind = ir.AttributeType.GRAPH
    return [a.value for a in node.attributes.values() if a.type == kind and a.value is not None]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and every value that its subgraphs refer to."""
    yield from filter(None, node.inputs)
    for body in subgraphs(node):
        yield from body.outputs
        for inner in body:
            yield from reads(inner)


def needed_nodes(
    nodes: Iterable[ir.Node], outputs: Iterable[ir.Value], given: Container[ir.Value] = ()
) -> list[ir.Node]:
    """The nodes that `outputs` depend on, in order. No node is needed for a value in `given`."""
    needed, found = set(outputs), []
    for node in reversed(list(nodes)):
        if any(value in needed and value not in given for value in node.outputs):
            needed.update(reads(node))
            found.append(node)
    return found[::-1]


def run_time_leaves(value: ir.Value) -> set[ir.Value]:
    """The values without a producer, other than constants, that `value` is computed from."""
    seen, pending = {value}, [value]
    while pending:
        node = pending.pop().producer()
        fresh = set(filter(None, node.inputs)) - seen if node else set()
        seen |= fresh
        pending += fresh
    return {v for v in seen if v.producer() is None and v.const_value is None}


def cut_advice(
    nodes: Sequence[ir.Node],
    failed: Collection[ir.Node],
    outputs: Sequence[ir.Value],
    is_computed: Callable[[ir.Value], bool],
) -> str:
    """Where to end the model so that the failed nodes, and all after them, are left out."""
    tail: set[ir.Value] = set()
    crossing: list[ir.Value] = []
    for node in nodes:
        inputs = list(reads(node))
        if node in failed or not tail.isdisjoint(inputs):
            crossing += inputs
            tail.update(node.outputs)
    top_level = {value for node in nodes for value in node.outputs} - tail
    cut = [
        v.name for v in dict.fromkeys([*outputs, *crossing]) if v in top_level and is_computed(v)
    ]
    if not cut:
        return "Compute it on the host, or export the model without it."
    return f"Compile with outputs={cut} and compute the rest on the host."
