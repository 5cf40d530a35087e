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

# From the model's outputs to its loss. It appends inputs for labels to the builder's graph.
Objective = Callable[[Builder, Sequence[ir.Value]], ir.Value]


@dataclass(frozen=True)
class Training:
    variables: Collection[str]  # the source's initializers that change: weights and statistics
    objective: Objective | None = None
    evaluating: bool = False  # BatchNorm and Dropout then behave as in inference
    master_weights: bool = True  # variables are float32 whatever the source has


def differentiable_forms(graph: ir.Graph) -> None:
    """Rewrite what PopART runs, but cannot differentiate or misreads in a training graph."""
    rewrite(graph, _as_gathers)
    rewrite(graph, _with_true_slopes)
    rewrite(graph, _cast_truth_values)


def _as_gathers(g: Builder, node: ir.Node) -> ir.Value | None:
    x, mode = operands(node)[0], attributes(node).get("mode")
    if node.op_type != "Pad" or mode in (None, "constant"):
        return None
    for axis, widths in enumerate(np.reshape(constant(node.inputs[1]), (2, -1)).T):  # type: ignore[arg-type]
        if widths.any():
            x = g.gather(x, np.pad(np.arange(dims(x)[axis], dtype=I32), widths, mode), axis)
    return x


def _with_true_slopes(g: Builder, node: ir.Node) -> ir.Value | None:
    x = operands(node)[0]
    if node.op_type in ("Max", "Min") and x is node.inputs[1]:  # both would get the gradient
        return x
    # PopART tells the two sides apart by the sign of the result.
    if node.op_type == "LeakyRelu" and (alpha := attributes(node).get("alpha", 0.01)) <= 0:
        return g.sub(g.op("Relu", x), g.mul(g.op("Relu", g.op("Neg", x)), alpha))
    return None


def _cast_truth_values(g: Builder, node: ir.Node) -> None:
    """Constants become Constant nodes, and PopART reads a boolean one four bytes at a time."""
    for index, value in enumerate(node.inputs):
        if (data := constant(value)) is not None and data.dtype == BOOL:
            cast = g.emit(
                "Cast", [g.const(data, I32)], {"to": onnx_code(BOOL)}, [(BOOL, data.shape)]
            )
            node.replace_input_with(index, cast[0])
