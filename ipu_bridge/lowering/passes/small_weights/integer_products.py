"""In half precision, scale the operands of an integer product instead of its result.

Exact sums of bytes need float32 products, in pieces. Scaled operands take one product in half.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import dims, dtype, is_constant, operands
from ipu_bridge.lowering.idioms.small_weights import expanded
from ipu_bridge.lowering.passes.fusion.matching import inherit_origins, made_by, operand_orders


def scale_before_integer_products(graph: ir.Graph) -> None:
    rewrite(graph, _scaled_first)


def _scaled_first(g: Builder, node: ir.Node) -> ir.Value | None:
    """Match `Cast(product) * (the left operand's scale * the weight's scale)`."""
    if node.op_type != "Mul" or dtype(node.outputs[0]) != F32:
        return None
    for total, step in operand_orders(node):
        cast, scales = made_by(total, "Cast"), made_by(step, "Mul")
        product = marks.INTEGER_PRODUCT.get(operands(cast)[0]) if cast else None
        if not (cast and product and scales) or dims(total) != dims(node.outputs[0]):
            continue
        left, weight, zero = product
        for left_scale, scale in operand_orders(scales):
            is_by_column = math.prod(dims(scale)[:-1]) == math.prod(dims(left_scale)) == 1
            if is_by_column and is_constant(scale) and left.graph is node.graph:
                inherit_origins(g, [operands(cast)[0].producer() or cast, cast, node])
                with g.full_precision():
                    x = g.mul(_without_bytes(g, left), g.reshape(left_scale, ()))
                g.pinned = False
                return g.op("MatMul", x, expanded(g, weight, g.reshape(scale, [-1]), zero))
    return None


def _without_bytes(g: Builder, centred: ir.Value) -> ir.Value:
    """Levels that were computed as floats need not become bytes, only to be floats again."""
    difference = made_by(centred, "Sub")
    if difference is None:
        return centred
    return g.sub(*map(_before_bytes, operands(difference)))


def _before_bytes(value: ir.Value) -> ir.Value:
    widening = made_by(value, "Cast")
    levels = marks.FLOAT_LEVELS.get(operands(widening)[0]) if widening else None
    return levels if levels is not None and dtype(levels) == dtype(value) else value
