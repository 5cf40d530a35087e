"""Softmax, its logarithm, and Hardmax."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect.builder import Builder, wrap_axis
from ipu_bridge.dialect.values import attributes, dims, dtype, operands, origins, rank
from ipu_bridge.lowering.passes.fusion.matching import made_by
from ipu_bridge.lowering.registry import Context, rule


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax_of_flattened(g: Context, x: ir.Value, *, axis: int = 1) -> ir.Value:
    """Before opset 13, the axes from `axis` on count as one."""
    axis = wrap_axis(axis, rank(x))
    if axis == rank(x) - 1:
        return softmax(g, x)
    rows = g.reshape(x, (*dims(x)[:axis], math.prod(dims(x)[axis:])))
    return g.reshape(softmax(g, rows), dims(x))


@rule("Softmax", "LogSoftmax", "Hardmax", since=13)
def softmax(g: Context, x: ir.Value, *, axis: int = -1) -> ir.Value:
    if 0 in dims(x):
        return x
    if g.node.op_type != "Hardmax":
        return softmax_along(g, g.node.op_type, x, axis)
    rows = g.move_axis(x, axis, -1)
    winner = g.op("ArgMax", rows, axis=rank(x) - 1, keepdims=1)
    chosen = g.op("Equal", winner, np.arange(dims(rows)[-1], dtype=I64))
    return g.move_axis(g.cast(chosen, dtype(x)), -1, axis)


def softmax_along(g: Builder, op_type: str, x: ir.Value, axis: int) -> ir.Value:
    """Softmax or LogSoftmax along any axis. The kernels take only the last."""
    return g.move_axis(g.op(op_type, g.move_axis(x, axis, -1), axis=rank(x) - 1), -1, axis)


def spelled_out_log_softmax(g: Builder, shifted: ir.Value, offset: ir.Value) -> ir.Value | None:
    """`shifted - offset` as a LogSoftmax, if `offset` is log(sum(exp(shifted)))."""
    nodes, value = [], offset
    for op_type in ("Log", "ReduceSum", "Exp"):
        if (node := made_by(value, op_type)) is None:
            return None
        nodes.append(node)
        value = operands(node)[0]
    reduction = attributes(nodes[1])
    if value is not shifted or len(reduction["axes"]) != 1 or not reduction["keepdims"]:
        return None
    g.origins = (*g.origins, *(origin for node in nodes for origin in origins(node)))
    return softmax_along(g, "LogSoftmax", shifted, reduction["axes"][0])
