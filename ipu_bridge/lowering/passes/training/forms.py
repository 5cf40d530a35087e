"""Rewrite single nodes whose gradient PopART lacks or gets wrong."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    is_trainable,
    onnx_code,
    operands,
    rank,
)
from ipu_bridge.dialect.verify_training import (
    leading_ones,
    may_overflow_gradient,
    misplaces_gradient,
    sums_wrong_axis,
)

_SELU_GAMMA = 1.0507010  # ONNX's default


def differentiable_forms(graph: ir.Graph) -> None:
    """Rewrite what PopART runs, but cannot differentiate or misreads in a training graph."""
    rewrite(graph, _pad_with_gathers)
    rewrite(graph, _cast_boolean_constants)


def avoid_wrong_gradients(graph: ir.Graph) -> None:
    """Rewrite the nodes for which PopART would silently compute a wrong gradient."""
    rewrite(graph, _leaky_relu_with_relus)
    rewrite(graph, _rising_hard_sigmoid)
    rewrite(graph, _elu_of_negative_part)
    rewrite(graph, _resize_with_gathers)
    rewrite(graph, _drop_choice_between_equals)
    rewrite(graph, _squeeze_matmul)


def shareable_operand(g: Builder, node: ir.Node) -> ir.Value:
    """The node's first operand, for several nodes to read. A weight is copied first.

    Its readers might otherwise fall into two stages of a pipeline, which cannot share a weight.
    """
    x = operands(node)[0]
    return g.mul(x, 1) if is_trainable(x) else x


def _pad_with_gathers(g: Builder, node: ir.Node) -> ir.Value | None:
    """Write reflect and edge padding as Gathers, which PopART can differentiate."""
    x, mode = operands(node)[0], attributes(node).get("mode")
    if node.op_type != "Pad" or mode in (None, "constant"):
        return None
    for axis, widths in enumerate(np.reshape(constant(node.inputs[1]), (2, -1)).T):  # type: ignore[arg-type]
        if widths.any():
            x = g.gather(x, np.pad(np.arange(dims(x)[axis], dtype=I32), widths, mode), axis)
    return x


def _cast_boolean_constants(g: Builder, node: ir.Node) -> None:
    """Store boolean constants as int32, behind a Cast.

    In a training graph, constants become Constant nodes, and PopART reads a boolean one four bytes
    at a time.
    """
    for index, value in enumerate(node.inputs):
        if (data := constant(value)) is not None and data.dtype == BOOL:
            cast = g.emit(
                "Cast", [g.const(data, I32)], {"to": onnx_code(BOOL)}, [(BOOL, data.shape)]
            )
            node.replace_input_with(index, cast[0])


def _leaky_relu_with_relus(g: Builder, node: ir.Node) -> ir.Value | None:
    """PopART picks LeakyRelu's slope by the sign of its result, which needs a positive alpha."""
    if node.op_type != "LeakyRelu" or (alpha := attributes(node).get("alpha", 0.01)) > 0:
        return None
    (x,) = operands(node)
    return g.sub(g.op("Relu", x), g.mul(g.op("Relu", g.op("Neg", x)), alpha))


def _rising_hard_sigmoid(g: Builder, node: ir.Node) -> ir.Value | None:
    """PopART finds the ends of HardSigmoid's slope by dividing by alpha, as if it were positive."""
    attrs = attributes(node)
    if node.op_type != "HardSigmoid" or attrs.get("alpha", 1) > 0:
        return None
    return g.op("HardSigmoid", g.mul(node.inputs[0], attrs["alpha"]), **attrs | {"alpha": 1})


def _elu_of_negative_part(g: Builder, node: ir.Node) -> ir.Value | None:
    """Leave the positive part of Elu or Selu to a Relu, so that no large number meets exp."""
    if not may_overflow_gradient(node):
        return None
    x, attrs = shareable_operand(g, node), attributes(node)
    positive = g.op("Relu", x)
    if node.op_type == "Selu":
        positive = g.mul(positive, attrs.get("gamma", _SELU_GAMMA))
    return g.add(positive, g.op(node.op_type, g.op("Min", x, 0), **attrs))


def _resize_with_gathers(g: Builder, node: ir.Node) -> ir.Value | None:
    """In training, a Resize only ever repeats each element a whole number of times."""
    if node.op_type != "Resize" or not misplaces_gradient(node):
        return None
    x = operands(node)[0]
    for axis, (size, resized) in enumerate(zip(dims(x), dims(node.outputs[0]), strict=True)):
        if resized != size:
            x = g.gather(x, np.arange(size, dtype=I32).repeat(resized // size), axis)
    return x


def _drop_choice_between_equals(g: Builder, node: ir.Node) -> ir.Value | None:
    """In Max(x, x), PopART would give the whole gradient to each operand."""
    if node.op_type in ("Max", "Min") and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    return None


def _squeeze_matmul(g: Builder, node: ir.Node) -> ir.Value | None:
    """Multiply without the leading axes of size 1, which make PopART miscount the others."""
    if node.op_type != "MatMul" or not sums_wrong_axis(node):
        return None
    (result,) = node.outputs
    kept = rank(result) - leading_ones(dims(result))
    left, right = (g.reshape(x, dims(x)[-kept:]) for x in operands(node))
    return g.reshape(g.op("MatMul", left, right), dims(result))
