"""Which nodes need float32's range, judged from the graph and its constants alone.

Half precision spans 6e-5 to 65504 at full accuracy. Three things in ordinary models leave it:
huge constants, tiny ones (epsilons), and sums of squares (variances and norms). A node that meets
one stays in float32, and so does what follows, up to the operator that brings the range back.
Attention masks are the exception: only their sign matters, so they are clamped.

Half precision also counts exactly only to 2048, so arithmetic on converted integers (positions,
time steps, a quantised product's sums) stays in float32 until it meets an activation or a layer.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, HALF_MAX, Array
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.operators import MATRIX_PRODUCTS, PRODUCTS, Numerics, operators_with
from ipu_bridge.dialect.values import constant, dims, dtype, operands, scalar

_SMALLEST_NORMAL = 2.0**-14
_SURELY_A_MASK = 1e9
_SUMS = operators_with(Numerics.SUMS)
_TELL_TINY_FROM_ZERO = operators_with(Numerics.SENSITIVE_NEAR_ZERO)
_PASS_MASKS_ON = operators_with(Numerics.PASSES_MASKS)
_KEEP_MAGNITUDE = operators_with(Numerics.KEEPS_MAGNITUDE)
_CARRY_INTEGERS = operators_with(Numerics.CARRIES_INTEGERS)


def nodes_needing_range(graph: ir.Graph) -> set[ir.Node]:
    masking, sensitive = feeding_only_softmax(graph), _sensitive_near_zero(graph)
    needing: set[ir.Node] = set()
    wide: set[ir.Value] = set()
    for node in graph:
        source = _is_summed_square(node) or _has_extreme_constant(
            node, node in masking, node in sensitive
        )
        if source or not wide.isdisjoint(node.inputs):
            needing.add(node)
            if source or _keeps_magnitude(node):
                wide.update(value for value in node.outputs if dtype(value) == F32)
    return needing | _integer_arithmetic(graph, masking)


def _integer_arithmetic(graph: ir.Graph, masking: set[ir.Node]) -> set[ir.Node]:
    """The nodes that compute only on integers that were cast to float32."""
    found: set[ir.Node] = set()
    values: set[ir.Value] = set()
    for node in graph:
        if node in masking or dtype(node.outputs[0]) != F32:
            continue
        floats = [v for v in operands(node) if dtype(v).kind == "f" and constant(v) is None]
        first = operands(node)[0]
        starts = node.op_type == "Cast" and dtype(first).kind in "iu" and dtype(first).itemsize > 1
        is_outer_product = node.op_type in MATRIX_PRODUCTS and dims(first)[-1] == 1
        carries = is_outer_product or node.op_type in _CARRY_INTEGERS
        if starts or (carries and floats and values.issuperset(floats)):
            found.add(node)
            if node.op_type not in ("Sin", "Cos"):
                values.update(node.outputs)
    return found


def _keeps_magnitude(node: ir.Node) -> bool:
    if node.op_type in ("Mul", "Div"):
        return any(scalar(value) is not None for value in node.inputs)
    return node.op_type in _KEEP_MAGNITUDE


def feeding_only_softmax(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose results reach only a Softmax, as an attention mask does."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in _PASS_MASKS_ON and all(
            not value.is_graph_output()
            and all(user.op_type == "Softmax" or user in found for user in value.consumers())
            for value in node.outputs
        ):
            found.add(node)
    return found


def _sensitive_near_zero(graph: ir.Graph) -> set[ir.Node]:
    """Nodes where a tiny constant is an epsilon, and not merely a small bias."""
    found: set[ir.Node] = set()
    values: set[ir.Value | None] = set(graph.outputs)
    for node in reversed(graph):
        passes_on = _keeps_magnitude(node) and not values.isdisjoint(node.outputs)
        if passes_on or node.op_type in _TELL_TINY_FROM_ZERO:
            found.add(node)
            values.update(node.inputs)
        elif node.op_type == "Div":
            values.add(node.inputs[1])
    return found


def _is_summed_square(node: ir.Node) -> bool:
    square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    power = node.op_type == "Pow" and (scalar(node.inputs[1]) or 0) > 1
    return (square or power) and dtype(node.outputs[0]) == F32 and _is_summed(node.outputs[0])


def _is_summed(value: ir.Value) -> bool:
    return any(
        user.op_type in _SUMS
        or (user.op_type in ("Reshape", "Transpose") and _is_summed(user.outputs[0]))
        for user in value.consumers()
    )


def _has_extreme_constant(node: ir.Node, feeds_softmax: bool, sensitive: bool) -> bool:
    if node.op_type == "Resize":
        return False
    for index, value in enumerate(node.inputs):
        data = constant(value)
        if data is None or data.dtype != F32 or not data.size:
            continue
        data = unrepeated(data)
        low, high = _finite_range(data)
        if _overflows(node.op_type, index, low, high, feeds_softmax):
            return True
        if _underflows(node, index, data, max(-low, high), sensitive):
            return True
    return False


def _finite_range(data: Array) -> tuple[float, float]:
    low, high = float(data.min()), float(data.max())
    if np.isfinite([low, high]).all():
        return low, high
    finite = data[np.isfinite(data)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _overflows(op_type: str, index: int, low: float, high: float, feeds_softmax: bool) -> bool:
    """Whether a constant is too large for float16, and clamping it would change results."""
    is_floor = op_type == "Max" or (op_type, index) == ("Clip", 1)
    is_ceiling = op_type == "Min" or (op_type, index) == ("Clip", 2)
    below = low < -HALF_MAX and not (is_floor or feeds_softmax)
    above = high > HALF_MAX and not (is_ceiling or (feeds_softmax and high >= _SURELY_A_MASK))
    return below or above


def _underflows(node: ir.Node, index: int, data: Array, largest: float, sensitive: bool) -> bool:
    """Whether a constant is too small for float16 in a place where that matters.

    Small entries beside large ones, and small biases, can be lost without harm.
    """
    if (node.op_type, index) == ("Div", 1):
        return bool(((data != 0) & (np.abs(data) < _SMALLEST_NORMAL)).any())
    is_epsilon = sensitive and data.min() == data.max()
    is_factor = (node.op_type == "Mul" or node.op_type in PRODUCTS) and index < 2
    return (is_epsilon or is_factor) and 0 < largest < _SMALLEST_NORMAL
