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
_STOPPED = (
    "its gradient is stopped, by detach, stop_gradient or no_grad, which can be followed only by "
    "freezing every weight before it",
    "Freeze those, or compute that tensor beforehand and pass it as an input.",
)
_ROUNDED = (
    "training passes gradients straight through quantisation, which is not supported",
    "Train the model that is not quantised, or freeze the weights before it.",
)
_RANDOM = ("its slopes are random in training", "Use LeakyReLU.")


def cut_off(graph: ir.Graph, loss: ir.Value, weights: Collection[str]) -> set[str]:
    """The weights that reach the loss only through stopped gradients, and so are as if frozen.

    Raises `CompileError` if the others would get another gradient than in the source.
    """
    nodes = needed_nodes(graph, [loss])
    reached = {value.name for value in _upstream(nodes, loss, past_stops=True)}
    trained = {value.name for value in _upstream(nodes, loss, past_stops=False)} & {*weights}
    # A file saved with gradients off altogether says nothing about the model.
    heeds_stops, trained = bool(trained), trained or reached & {*weights}
    active, problems = {graph.initializers[name] for name in trained if name}, []
    for node in _with_inner(nodes):
        name, op_type = origins(node)[0]
        if op_type == "rrelu":
            problems.append(Problem(name, op_type, *_RANDOM))
        if not _passes_gradient(node) or active.isdisjoint(reads(node)):
            continue
        if op_type.startswith(_QUANTIZERS):
            problems.append(Problem(name, op_type, *_ROUNDED))
        elif heeds_stops and marks.STOPS_GRADIENT.get(node):
            problems.append(Problem(name, op_type, *_STOPPED))
        active.update(node.outputs)
        active.update(value for body in subgraphs(node) for value in body.inputs)
    if problems:
        raise CompileError(problems)
    return {*weights} & (reached - trained)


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
    found = {loss}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs) and (
            past_stops or not marks.STOPS_GRADIENT.get(node)
        ):
            found.update(reads(node))
    return found
