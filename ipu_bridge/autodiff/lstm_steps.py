"""An LSTM written step by step, so that its gradient finds the gates that the forward pass made.

A standard graph writes a repeated node once, so both passes call this and share the results.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.standard import StandardGraph


class Step(NamedTuple):
    """The activated gates of one step, in ONNX's order, and the states after it."""

    input_gate: str
    output_gate: str
    forget_gate: str
    candidate: str
    cell: str
    hidden: str


def lstm_steps(
    out: StandardGraph,
    steps: int,
    batch: int,
    size: int,
    x: str,
    weights: str,
    recurrence: str,
    bias: str = "",
    lengths: str = "",
    hidden: str = "",
    cell: str = "",
) -> list[Step]:
    """The operands are those of the dialect's LSTM, which never has `lengths`."""
    operands = [out.reshape(x, [steps * batch, -1]), out.reshape(weights, [4 * size, -1])]
    if bias:
        operands.append(out.op("ReduceSum", out.reshape(bias, [2, -1]), out.ints([0])))
    projected = out.op("Gemm", *operands, transB=1)
    matrix = out.op("Transpose", out.reshape(recurrence, [-1, size]), perm=[1, 0])
    hidden, cell = (
        out.reshape(state, [batch, size])
        if state
        else out.op("Expand", out.constant(np.zeros((), F32)), out.ints([batch, size]))
        for state in (hidden, cell)
    )
    found = []
    for rows in out.multi("Split", steps, projected, out.ints([batch] * steps), axis=0):
        sums = out.op("Add", out.op("MatMul", hidden, matrix), rows)
        *gates, candidate = out.multi("Split", 4, sums, out.ints([size] * 4), axis=1)
        admit, show, keep = (out.op("Sigmoid", gate) for gate in gates)
        candidate = out.op("Tanh", candidate)
        cell = out.op("Add", out.op("Mul", keep, cell), out.op("Mul", admit, candidate))
        hidden = out.op("Mul", show, out.op("Tanh", cell))
        found.append(Step(admit, show, keep, candidate, cell, hidden))
    return found
