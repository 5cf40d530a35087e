"""Divide by multiplying, which the tiles do several times faster."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import PRODUCTS, KernelKind, Numerics, operators_with
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import constant, dims, dtype, operands

_WIDEST = 2.0**14  # a divisor and its reciprocal both keep their digits in half precision
_MOST_DIVISORS = 2**14  # a larger constant is a weight, which may be tied
_STEPS = operators_with(Numerics.ROUNDS) | operators_with(Numerics.COMPARES) | {"Mod", "Loop"}
_LAYERS = PRODUCTS | operators_with(KernelKind.SOFTMAX) | operators_with(KernelKind.NORMALIZATION)


def multiply_by_reciprocals(graph: ir.Graph) -> None:
    if any(node.op_type == "Div" for node in graph):
        rewrite(graph, functools.partial(_as_product, _needed_exactly(graph)))


def _needed_exactly(graph: ir.Graph) -> set[ir.Value]:
    """The values whose last digit may show: 49 * (1 / 49) is less than 1, and rounds down to 0.

    They reach a rounding or a comparison, or are returned without passing a layer.
    """
    stepped: set[ir.Value] = set()
    returned = set(graph.outputs)
    for node in reversed(graph):
        leaves_floats = node.op_type == "Cast" and dtype(node.outputs[0]).kind != "f"
        if node.op_type in _STEPS or leaves_floats or not stepped.isdisjoint(node.outputs):
            stepped.update(operands(node))
        if node.op_type not in _LAYERS and not returned.isdisjoint(node.outputs):
            returned.update(operands(node))
    return stepped | returned


def _as_product(exact: set[ir.Value], g: Builder, node: ir.Node) -> ir.Value | None:
    if node.op_type != "Div" or dtype(node.outputs[0]).kind != "f":
        return None
    x, divisor = operands(node)
    data = constant(divisor)
    if data is None or (core := unrepeated(data)).size > _MOST_DIVISORS:
        return None
    size = np.abs(core)
    if not ((size >= 1 / _WIDEST) & (size <= _WIDEST)).all():
        return None
    is_power_of_two = (np.frexp(size)[0] == 0.5).all()
    if not is_power_of_two and (dtype(x) != F32 or node.outputs[0] in exact):
        return None
    return g.mul(x, g.const(np.broadcast_to(1 / core, dims(divisor)), dtype(x)))
