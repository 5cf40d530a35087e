"""Remove the nodes that change nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import DType
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, dims, dtype, is_constant, operands
from ipu_bridge.lowering.passes.fusion.matching import made_by, operand_orders, uniform

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}


def drop_no_ops(graph: ir.Graph) -> None:
    rewrite(graph, _simplified)


def _simplified(g: Builder, node: ir.Node) -> ir.Value | Sequence[ir.Value] | None:
    inputs, result = operands(node), node.outputs[0]
    x = inputs[0]
    if all(map(is_constant, inputs)):  # a removed Where can expose these
        return g.multi(node.op_type, *node.inputs, **attributes(node))
    if node.op_type in _NEUTRAL:
        for kept, other in operand_orders(node):
            if dims(kept) == dims(result) and uniform(other) == _NEUTRAL[node.op_type]:
                return kept
    elif node.op_type == "Where" and (condition := uniform(x)) is not None:
        return g.expand(inputs[1 if condition else 2], dims(result))
    elif node.op_type == "Reshape" and (made_by(x, "Reshape") or dims(x) == dims(result)):
        return g.reshape(x, dims(result))
    elif node.op_type == "Not" and (inner := made_by(x, "Not")):
        return operands(inner)[0]
    elif node.op_type == "Cast":
        source = operands(inner)[0] if (inner := made_by(x, "Cast")) else x
        if dtype(source) == dtype(result) and _holds(dtype(x), dtype(source)):
            return source
    return None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` survives in `wide`."""
    if wide.kind == "f" and narrow.kind in "iu":  # NumPy calls int64 to float64 safe
        return wide.itemsize > narrow.itemsize
    return bool(np.can_cast(narrow, wide))
