"""Give RMSNorm the cheaper of its two forms: `x / root`, or `x * (1 / root)`.

The second has one more kernel, but divides once for each row and not for each element. The pass
follows the choice of precision, because a reciprocal can leave half precision's range.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import dims, dtype, operands
from ipu_bridge.lowering.passes.fusion.matching import (
    inherit_origins,
    made_by,
    operand_orders,
    single_use_producer,
)

# By the planner's costs, the two forms are equal at about 170,000 elements.
_FEW_ELEMENTS, _MANY_ELEMENTS = 2**16, 2**18
_SHORTEST_ROW = 16


def choose_rms_norm_forms(graph: ir.Graph) -> None:
    rewrite(graph, _cheaper_form)


def _cheaper_form(g: Builder, node: ir.Node) -> ir.Value | None:
    if node.op_type not in ("Mul", "Div") or dtype(node.outputs[0]) != F32:
        return None
    elements = math.prod(dims(node.outputs[0]))
    for x, other in operand_orders(node):
        if elements < _SHORTEST_ROW * math.prod(dims(other)):
            continue
        if node.op_type == "Div" and elements >= _MANY_ELEMENTS and _is_root_of_mean(other):
            return g.mul(x, g.op("Reciprocal", other))
        inverse = single_use_producer(other, "Reciprocal") if node.op_type == "Mul" else None
        if inverse and elements <= _FEW_ELEMENTS and _is_root_of_mean(operands(inverse)[0]):
            inherit_origins(g, [node, inverse])
            return g.div(x, operands(inverse)[0])
    return None


def _is_root_of_mean(value: ir.Value) -> bool:
    root = made_by(value, "Sqrt")
    add = None if root is None else made_by(operands(root)[0], "Add")
    return add is not None and any(made_by(term, "ReduceMean") for term in operands(add))
