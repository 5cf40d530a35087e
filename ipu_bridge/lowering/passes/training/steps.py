"""Stop the gradient at piecewise constant operators, such as Floor and Sign."""

from __future__ import annotations

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.gradient_flow import gradient_flow
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import operands
from ipu_bridge.dialect.verify_training import gives_zero_gradient


def detach_steps(graph: ir.Graph) -> None:
    """Put a Detach after each step function that has a weight before it.

    PopART would send zeros back. A weight that gets only those would still decay, and a zero that
    meets an infinite slope on its way becomes NaN.
    """
    flow = gradient_flow(graph)

    def detach(g: Builder, node: ir.Node) -> ir.Value | None:
        if flow.is_differentiated(node) and gives_zero_gradient(node, flow):
            return g.op("Detach", g.op(node.op_type, *operands(node)))
        return None

    rewrite(graph, detach)
