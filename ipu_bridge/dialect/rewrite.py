"""Edit a dialect graph in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import origins, source_names
from ipu_bridge.errors import CompileError, Problem, Refusal

# Takes a builder placed before a node. Gives the node's new results, or None to keep the node.
Rewriter = Callable[[Builder, ir.Node], ir.Value | Sequence[ir.Value] | None]


def rewrite(graph: ir.Graph, rewriter: Rewriter) -> None:
    """Offer every node, in order, to `rewriter`. The nodes that it makes are not offered."""
    problems = []
    builder = Builder(graph)
    for node in graph:
        builder.move_before(node)
        try:
            results = rewriter(builder, node)
        except Refusal as refusal:
            problems.append(problem(node, refusal.cause, refusal.way_out))
            continue
        if results is not None:
            replace_node(node, [results] if isinstance(results, ir.Value) else results)
    if problems:
        raise CompileError(problems)


def problem(node: ir.Node, cause: str, way_out: str = "") -> Problem:
    """A problem that names the source node, since the user does not know the lowered one."""
    return Problem(*origins(node)[0], cause, way_out)


def replace_value(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    source_names(new).extend(source_names(old))
    source_names(old).clear()


def replace_node(node: ir.Node, results: Sequence[ir.Value]) -> None:
    """Replace a node's results, and remove it and the nodes that fed only it."""
    for old, new in zip(node.outputs, results, strict=False):
        replace_value(old, new)
    remove_if_dead(node)


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def remove_if_dead(node: ir.Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        pending += filter(None, (value.producer() for value in node.inputs if value))
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        node.graph.remove(node)
