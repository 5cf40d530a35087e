"""What lowering does differently for a graph that will be trained."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, constant, dims, onnx_code, operands

# Builds the loss from the model's outputs, and appends inputs for the labels to the graph.
Objective = Callable[[Builder, Sequence[ir.Value]], ir.Value]


@dataclass(frozen=True)
class Training:
    """Which weights a graph trains, against which loss, and in which mode."""

    variables: Collection[str]  # the source's initializers that change: weights and statistics
    objective: Objective | None = None
    evaluating: bool = False  # BatchNorm and Dropout then behave as in inference
    master_weights: bool = True  # variables are float32 whatever the source has


def differentiable_forms(graph: ir.Graph) -> None:
    """Rewrite what PopART runs, but cannot differentiate or misreads in a training graph."""
    rewrite(graph, _pad_with_gathers)
    rewrite(graph, _avoid_wrong_gradients)
    rewrite(graph, _cast_boolean_constants)


def _pad_with_gathers(g: Builder, node: ir.Node) -> ir.Value | None:
    """Write reflect and edge padding as Gathers, which PopART can differentiate."""
    x, mode = operands(node)[0], attributes(node).get("mode")
    if node.op_type != "Pad" or mode in (None, "constant"):
        return None
    for axis, widths in enumerate(np.reshape(constant(node.inputs[1]), (2, -1)).T):  # type: ignore[arg-type]
        if widths.any():
            x = g.gather(x, np.pad(np.arange(dims(x)[axis], dtype=I32), widths, mode), axis)
    return x


def _avoid_wrong_gradients(g: Builder, node: ir.Node) -> ir.Value | None:
    """Rewrite the nodes for which PopART would compute a wrong gradient."""
    x = operands(node)[0]
    if (
        node.op_type in ("Max", "Min") and x is node.inputs[1]
    ):  # each operand would get the gradient
        return x
    # PopART picks LeakyRelu's slope by the sign of its result, which needs a positive alpha.
    if node.op_type == "LeakyRelu" and (alpha := attributes(node).get("alpha", 0.01)) <= 0:
        return g.sub(g.op("Relu", x), g.mul(g.op("Relu", g.op("Neg", x)), alpha))
    return None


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
