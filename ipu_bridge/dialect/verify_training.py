"""Check that PopART would differentiate a graph, and rightly. Runs on every training graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, Dims
from ipu_bridge.dialect.gradient_flow import GradientFlow, gradient_flow
from ipu_bridge.dialect.operators import OPERATORS, Gradient
from ipu_bridge.dialect.values import attributes, dims, operands, origins, rank, scalar
from ipu_bridge.errors import InternalError


def verify_training(graph: ir.Graph) -> None:
    """The graph must have passed `verify`. Lowering avoids each fault, so one found is our bug."""
    flow = gradient_flow(graph)
    faults = [
        f"a {node.op_type} from {origins(node)[0].name!r} {fault}"
        for node in graph
        if flow.is_differentiated(node)
        for fault in _faults(node, flow)
    ]
    if faults:
        raise InternalError(f"PopART would not train this graph rightly: {'; '.join(faults)}")


def lacks_needed_gradient(node: ir.Node, flow: GradientFlow) -> bool:
    """Whether the node's gradient operator reads the gradient of a result that has none.

    GRU's declares that of Y optional, but its kernel reads it all the same.
    """
    if node.op_type == "Split":
        return not flow.gets_gradient.issuperset(node.outputs)
    return node.op_type in ("LSTM", "GRU") and node.outputs[0] not in flow.gets_gradient


def drops_gradient(node: ir.Node, flow: GradientFlow) -> bool:
    """Whether a result reaches the loss without a gradient, which makes PopART give the node up.

    It then silently passes nothing back, or throws if another result's gradient arrives later.
    """
    return any(
        value in flow.reaches_loss and value not in flow.gets_gradient for value in node.outputs
    )


def gives_zero_gradient(node: ir.Node, flow: GradientFlow) -> bool:
    """Whether the node is piecewise constant, and PopART would send zeros back to a weight."""
    is_step = OPERATORS[node.op_type].gradient is Gradient.ZERO
    return is_step and node.outputs[0] in flow.carries_weights


def leading_ones(shape: Dims) -> int:
    return len(list(itertools.takewhile(lambda size: size == 1, shape)))


def sums_wrong_axis(matmul: ir.Node) -> bool:
    """Whether PopART would sum the gradient of a broadcast operand over other axes than its own.

    It squeezes the gradient's leading axes of size 1, but numbers the axes to sum as the operand
    does. The two disagree if the operand has one of the squeezed axes.
    """
    shape = dims(matmul.outputs[0])
    return any(
        math.prod(dims(x)[:-2]) != math.prod(shape[:-2])
        and rank(x) > len(shape) - leading_ones(shape)
        for x in operands(matmul)
    )


def may_overflow_gradient(node: ir.Node) -> bool:
    """Whether the node is an Elu or Selu whose operand may be positive.

    PopART's gradient multiplies exp(x) by 0 there, which in float16 is NaN from x = 11.1.
    """
    if node.op_type not in ("Elu", "Selu"):
        return False
    before = operands(node)[0].producer()
    return before is None or before.op_type != "Min" or scalar(before.inputs[1]) != 0


def misplaces_gradient(resize: ir.Node) -> bool:
    """Whether PopART would send a copy's gradient to another element than the one it repeats.

    It multiplies positions by the inverse scale in float32, which falls short for 41, for example.
    """
    for size, resized in zip(dims(operands(resize)[0]), dims(resize.outputs[0]), strict=True):
        positions, inverse = np.arange(resized + 1), F32.type(size) / F32.type(resized)
        if (np.floor(positions.astype(F32) * inverse) != positions * size // resized).any():
            return True
    return False


def _faults(node: ir.Node, flow: GradientFlow) -> Iterator[str]:
    op_type, attrs = node.op_type, attributes(node)
    if lacks_needed_gradient(node, flow):
        yield "has a result without a gradient, which its own gradient needs"
    elif drops_gradient(node, flow):
        yield "has a result that reaches the loss without a gradient, so it would pass none back"
    if gives_zero_gradient(node, flow):
        yield "would give the weights before it a gradient of zero, so they would decay"
    if op_type == "MatMul" and sums_wrong_axis(node):
        yield "would have the gradient of a broadcast operand summed over the wrong axis"
    if op_type in ("Max", "Min") and node.inputs[0] is node.inputs[1]:
        yield "has one value as both operands, which would get its gradient twice"
    if op_type in ("LeakyRelu", "HardSigmoid") and attrs.get("alpha", 1) <= 0:
        yield "needs a positive alpha for its gradient"
    if may_overflow_gradient(node):
        yield "would have a gradient of NaN for a large operand"
    if op_type == "Pad" and attrs.get("mode", "constant") != "constant":
        yield f"has no gradient in mode {attrs['mode']!r}"
    if op_type == "Resize" and attrs.get("mode", "nearest") != "nearest":
        yield f"has no gradient in mode {attrs['mode']!r}"
    elif op_type == "Resize" and misplaces_gradient(node):
        yield "would send gradients to the wrong elements"
