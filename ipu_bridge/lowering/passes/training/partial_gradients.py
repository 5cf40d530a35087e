"""Rewrite the nodes of which only some results get a gradient.

PopART throws for some of these, and for the others silently drops the node's whole gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.gradient_flow import GradientFlow, gradient_flow
from ipu_bridge.dialect.rewrite import remove_if_dead, rewrite
from ipu_bridge.dialect.values import attributes, dims, dtype
from ipu_bridge.dialect.verify_training import drops_gradient, lacks_needed_gradient
from ipu_bridge.lowering.passes.training.forms import shareable_operand

_Results = Sequence[ir.Value]


def complete_gradients(graph: ir.Graph) -> None:
    """No rewrite changes which operands get a gradient, so the flow is found only once."""
    flow = gradient_flow(graph)

    def complete(g: Builder, node: ir.Node) -> _Results | None:
        is_partial = lacks_needed_gradient(node, flow) or drops_gradient(node, flow)
        if flow.is_differentiated(node) and is_partial:
            return _REWRITES[node.op_type](g, node, flow)
        return None

    rewrite(graph, complete)
    for node in list(reversed(graph)):  # the stand-ins for results that nothing reads
        remove_if_dead(node)


def _applied_to(g: Builder, node: ir.Node, x: ir.Value | None) -> _Results:
    """The results of a copy of the node, with `x` as its first operand."""
    return g.multi(node.op_type, x, *node.inputs[1:], **attributes(node))


def _split_in_runs(g: Builder, node: ir.Node, flow: GradientFlow) -> _Results:
    """Slice off each run of parts that are alike in getting a gradient or not, and split that."""
    x, axis = shareable_operand(g, node), attributes(node)["axis"]
    parts: list[ir.Value] = []
    start = 0
    for _, run in itertools.groupby(node.outputs, lambda part: part in flow.gets_gradient):
        sizes = [dims(part)[axis] for part in run]
        parts += g.split(g.slice(x, {axis: slice(start, start + sum(sizes))}), sizes, axis)
        start += sum(sizes)
    return parts


def _sort_twice(g: Builder, node: ir.Node, flow: GradientFlow) -> _Results:
    """One node gives the values, and another the indices."""
    x = shareable_operand(g, node)
    return _applied_to(g, node, x)[0], _applied_to(g, node, x)[1]


def _dropout_by_its_mask(g: Builder, node: ir.Node, flow: GradientFlow) -> _Results:
    """A second Dropout would draw another mask. So this one gives only the mask, to multiply by."""
    x = shareable_operand(g, node)
    _, mask = _applied_to(g, node, x)
    factors = g.mul(g.cast(mask, dtype(x)), 1 / (1 - attributes(node)["ratio"]))
    return g.mul(x, factors), mask


def _states_from_sequence(g: Builder, node: ir.Node, flow: GradientFlow) -> _Results:
    """The last hidden state is the last step of Y.

    An LSTM's cell state is not in Y, so the two are joined and cut apart again. Then a gradient of
    either gives the other one of zeros.
    """
    sequence, hidden, *cells = _applied_to(g, node, node.inputs[0])
    if cells and node.outputs[2] in flow.reaches_loss:
        joined = g.concat([sequence, g.unsqueeze(cells[0], [0])], 0)
        sequence = g.slice(joined, {0: slice(-1)})
        cells = [g.reshape(g.slice(joined, {0: slice(-1, None)}), dims(hidden))]
    return sequence, g.reshape(g.slice(sequence, {0: slice(-1, None)}), dims(hidden)), *cells


_REWRITES: dict[str, Callable[[Builder, ir.Node, GradientFlow], _Results]] = {
    "Split": _split_in_runs,
    "Sort": _sort_twice,
    "Dropout": _dropout_by_its_mask,
    "LSTM": _states_from_sequence,
    "GRU": _states_from_sequence,
    "RNN": _states_from_sequence,
}
