"""Places where the source's gradient is not that of its forward computation."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.traversal import needed_nodes, reads, subgraphs
from ipu_bridge.dialect.values import origins
from ipu_bridge.errors import CompileError, Problem

_WITHOUT_GRADIENT = frozenset(
    [
        *("Shape", "Size", "Floor", "Ceil", "Round", "Sign", "ArgMax", "ArgMin", "IsNaN", "IsInf"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "NonZero"),
    ]
)
_QUANTIZERS = ("fake_", "quantize_linear", "QuantizeLinear", "DynamicQuantizeLinear")
_UNTRACKED = (
    "it is changed in place under no_grad or through detach, so its gradient is that of the old "
    "value",
    "Assign the result to a new name, or freeze the weights before it.",
)
_ROUNDED = (
    "training passes gradients straight through quantisation, which is not supported",
    "Train the model that is not quantised, or freeze the weights before it.",
)
_OWN_BACKWARD = (
    "a PyLayer has a backward function of its own, which Paddle does not export",
    "Write it as a plain function, or freeze the weights in it and before it.",
)
_RANDOM = ("its slopes are random in training", "Use LeakyReLU.")


def cut_off(graph: ir.Graph, loss: ir.Value, weights: Collection[str]) -> set[str]:
    """The weights that reach the loss only through stopped gradients, and so are as if frozen.

    Raises `CompileError` if the others would get another gradient than in the source.
    """
    nodes = list(_with_inner(needed_nodes(graph, [loss])))
    reached, with_gradient = (_upstream(nodes, loss, past_stops) for past_stops in (True, False))
    starts = {graph.initializers[name] for name in weights}
    affected, active = (_downstream(nodes, starts, past_stops) for past_stops in (True, False))
    problems = []
    for node in nodes:
        name, op_type = origins(node)[0]
        if op_type == "rrelu":
            problems.append(Problem(name, op_type, *_RANDOM))
        if with_gradient.isdisjoint(node.outputs):
            continue
        if op_type.startswith(_QUANTIZERS) and not active.isdisjoint(node.outputs):
            problems.append(Problem(name, op_type, *_ROUNDED))
        elif marks.UNTRACKED_WRITE.get(node) and not affected.isdisjoint(node.outputs):
            problems.append(Problem(name, op_type, *_UNTRACKED))
        # A PyLayer may pass a gradient even where its forward, such as rounding, has none.
        elif marks.OWN_BACKWARD.is_on(node) and starts & _upstream(
            nodes, node.outputs[0], past_stops=True
        ):
            problems.append(Problem(name, op_type, *_OWN_BACKWARD))
    if problems:
        raise CompileError(problems)
    return {value.name or "" for value in starts & (reached - with_gradient)}


def _with_inner(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from _with_inner(list(body))


def _passes_gradient(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return node.op_type not in _WITHOUT_GRADIENT


def _upstream(nodes: Sequence[ir.Node], loss: ir.Value, past_stops: bool) -> set[ir.Value]:
    """All that a branch or loop reads is counted, even behind a stop inside it."""
    found = {loss}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs) and (past_stops or not _stops(node)):
            found.update(reads(node))
    return found


def _downstream(nodes: Sequence[ir.Node], starts: set[ir.Value], past_stops: bool) -> set[ir.Value]:
    found = set(starts)
    for node in nodes:
        passes = _passes_gradient(node) and (past_stops or not _stops(node))
        if passes and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
            found.update(value for body in subgraphs(node) for value in body.inputs)
    return found


def _stops(node: ir.Node) -> bool:
    return marks.STOPS_GRADIENT.is_on(node)
