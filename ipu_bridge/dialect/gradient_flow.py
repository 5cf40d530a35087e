"""Where PopART's autodiff sends gradients in a dialect graph."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.dialect import marks
from ipu_bridge.dialect.operators import DATA, OPERATORS, Gradient
from ipu_bridge.dialect.values import dtype, is_trainable, operands


@dataclass(frozen=True)
class GradientFlow:
    """Three sets of values. In a graph that has no loss, the outputs stand for it.

    PopART first builds the gradients of all it can reach from the loss, and prunes them later. So
    a node can fail to be differentiated although no weight comes before it.
    """

    reaches_loss: set[ir.Value]  # in any way, also as an index or through a comparison
    gets_gradient: set[ir.Value]
    carries_weights: set[ir.Value]  # a gradient of this value would go on to a weight

    def is_differentiated(self, node: ir.Node) -> bool:
        return not self.gets_gradient.isdisjoint(node.outputs)


def gradient_flow(graph: ir.Graph) -> GradientFlow:
    ends = graph.outputs[:1] if marks.ENDS_IN_LOSS.is_on(graph) else graph.outputs
    flow = GradientFlow(set(ends), set(filter(_is_float, ends)), set())
    for node in reversed(graph):
        if not flow.reaches_loss.isdisjoint(node.outputs):
            flow.reaches_loss.update(operands(node))
        if flow.is_differentiated(node):
            flow.gets_gradient.update(_differentiated_operands(node))
    for node in graph:
        flow.carries_weights.update(filter(is_trainable, operands(node)))
        if not flow.carries_weights.isdisjoint(_differentiated_operands(node)):
            flow.carries_weights.update(filter(_is_float, node.outputs))
    return flow


def _is_float(value: ir.Value) -> bool:
    return dtype(value).kind == "f"


def _differentiated_operands(node: ir.Node) -> list[ir.Value]:
    """A piecewise constant operator counts, because PopART gives its operand a gradient of 0."""
    operator = OPERATORS[node.op_type]
    if operator.gradient not in (Gradient.RULE, Gradient.ZERO):
        return []
    inputs = node.inputs[:1] if node.op_type == "Mod" else node.inputs  # a divisor gets none
    return [
        value
        for index, value in enumerate(inputs)
        if value is not None and operator.role(index) == DATA and _is_float(value)
    ]
