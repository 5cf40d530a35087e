"""Softmax, its logarithm, and Hardmax."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, HALF_MAX, I64
from ipu_bridge.dialect.builder import Builder, wrap_axis
from ipu_bridge.dialect.values import attributes, dims, dtype, operands, origins, rank
from ipu_bridge.lowering.passes.fusion.matching import made_by
from ipu_bridge.lowering.registry import Context, rule

_NEARLY_CERTAIN = -(2**-10)  # from this log-probability on, two terms of the series are enough


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax_of_flattened(g: Context, x: ir.Value, *, axis: int = 1) -> ir.Value:
    """Before opset 13, the axes from `axis` on count as one."""
    axis = wrap_axis(axis, rank(x))
    if g.is_exported and axis == rank(x) - 1 and g.node.op_type != "Hardmax":
        return g.op(g.node.op_type, x, axis=axis)  # expanding it again would round differently
    rows = g.reshape(x, (*dims(x)[:axis], math.prod(dims(x)[axis:])))
    return g.reshape(softmax(g, rows), dims(x))


@rule("Softmax", "LogSoftmax", "Hardmax", since=13)
def softmax(g: Context, x: ir.Value, *, axis: int = -1) -> ir.Value:
    if 0 in dims(x):
        return x
    if g.node.op_type == "LogSoftmax":
        return log_probabilities(g, x, axis)
    rows = g.move_axis(x, axis, -1)
    if g.node.op_type == "Softmax":
        return g.move_axis(probabilities(g, rows), -1, axis)
    winner = g.op("ArgMax", rows, axis=rank(x) - 1, keepdims=1)
    chosen = g.op("Equal", winner, np.arange(dims(rows)[-1], dtype=I64))
    return g.move_axis(g.cast(chosen, dtype(x)), -1, axis)


def probabilities(g: Builder, rows: ir.Value) -> ir.Value:
    """Softmax along the last axis.

    A float16 source is computed in the steps of ONNX's definition, so that it rounds alike.
    """
    if dtype(rows) != F16 or not 0 < dims(rows)[-1] <= HALF_MAX:  # a longer sum could overflow
        return g.op("Softmax", rows, axis=rank(rows) - 1)
    powers = g.op("Exp", g.sub(rows, g.reduce("ReduceMax", rows, [-1], keepdims=True)))
    return g.div(powers, g.reduce("ReduceSum", powers, [-1], keepdims=True))


def log_probabilities(g: Builder, x: ir.Value, axis: int) -> ir.Value:
    """LogSoftmax that stays accurate for a nearly certain class.

    The kernel takes the logarithm of a sum near 1, which rounds a small loss to zero. So such a
    class gets log(1 - p), where p is the probability of all the others.
    """
    y = g.op("LogSoftmax", g.move_axis(x, axis, -1), axis=rank(x) - 1)
    if dtype(x) != F16:  # float16 cannot hold so small a loss anyway
        certain = g.op("Greater", y, _NEARLY_CERTAIN)
        others = g.reduce("ReduceSum", g.where(certain, 0, g.op("Exp", y)), [-1], keepdims=True)
        y = g.where(certain, g.mul(others, g.sub(g.mul(others, -0.5), 1)), y)
    return g.move_axis(y, -1, axis)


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
    return log_probabilities(g, shifted, reduction["axes"][0])
