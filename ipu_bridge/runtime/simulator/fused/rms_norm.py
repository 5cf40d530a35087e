"""A row divided by the root of its mean square, as SimplifiedLayerNormalization."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import attributes, dims, operands, rank, scalar
from ipu_bridge.runtime.simulator.fused.matching import Names, either_order, inner, private


def rms_norm(out: StandardGraph, name: Names, node: ir.Node) -> str | None:
    """`node` normalises the rows, or multiplies normalised rows by a weight."""
    if found := _normalised(node):
        x, epsilon = found
        return _write(out, name(x), out.constant(np.ones(dims(x)[-1], F32)), epsilon)
    for rows, weight in either_order(node) if node.op_type == "Mul" else ():
        before = private(rows, "Mul", "Div")
        if before and dims(weight) == dims(rows)[-1:] and (found := _normalised(before)):
            x, epsilon = found
            return _write(out, name(x), name(weight), epsilon)
    return None


def _write(out: StandardGraph, x: str, weight: str, epsilon: float) -> str:
    return out.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=epsilon)


def _normalised(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The rows and the epsilon."""
    for x, root in _quotients(node):
        sqrt = private(root, "Sqrt")
        add = private(operands(sqrt)[0], "Add") if sqrt else None
        for mean, other in either_order(add) if add else ():
            epsilon = scalar(other)
            if epsilon and dims(x) == dims(node.outputs[0]) and _is_mean_square(mean, x):
                return x, float(epsilon)
    return None


def _quotients(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to read the node as a numerator and a denominator."""
    if node.op_type == "Div":
        return [next(either_order(node))]
    return [
        (x, operands(reciprocal)[0])
        for x, factor in either_order(node)
        if (reciprocal := private(factor, "Reciprocal"))
    ]


def _is_mean_square(value: ir.Value, x: ir.Value) -> bool:
    mean = private(value, "ReduceMean")
    if not mean or dims(value) != (*dims(x)[:-1], 1) or 0 in dims(x):
        return False
    square = inner(operands(mean)[0], "Mul", "Pow")
    if not square or tuple(attributes(mean)["axes"]) != (rank(x) - 1,):
        return False
    a, b = operands(square)
    return a is x and (b is x if square.op_type == "Mul" else scalar(b) == 2)
