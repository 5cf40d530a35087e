"""Where an axis of an operand ends up in a result. Each function is an `AxisRule`."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect.operators.record import MIXED
from ipu_bridge.dialect.values import attributes, operands, rank, scalar


def _from_end(node: ir.Node, index: int, axis: int) -> int:
    """The axis as a negative number."""
    operand = node.inputs[index]
    assert operand is not None
    return axis - rank(operand)


def _outside(combined: Sequence[int], node: ir.Node, axis: int, y: ir.Value) -> int:
    """For an operator that mixes along the `combined` axes, and may drop them."""
    if axis in combined:
        return MIXED
    drops_axes = rank(y) < rank(operands(node)[0])
    return axis - sum(other < axis for other in combined) if drops_axes else axis


def same_position(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    """The axis keeps its number. Windows that overlap along it are not reported as mixing."""
    return axis


def broadcasting(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return rank(y) + _from_end(node, index, axis)


def reshaped(node: ir.Node, index: int, axis: int, y: ir.Value) -> None:
    """Only the order of the flattened elements is kept."""
    return


def permuted(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return list(attributes(node)["perm"]).index(axis)


def flipped(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return MIXED if axis in attributes(node)["dimensions"] else axis


def reduced(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return _outside(attributes(node)["axes"], node, axis, y)


def along_axis(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return _outside([attributes(node)["axis"]], node, axis, y)


def accumulated(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return MIXED if axis == scalar(node.inputs[1]) else axis


def gathered(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """The axes of the indices take the place of the axis that they select from."""
    selected: int = attributes(node)["axis"]
    if index == 1:
        return selected + axis
    if axis == selected:
        return None
    return axis if axis < selected else broadcasting(node, index, axis, y)


def scattered(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    return None if axis == attributes(node)["axis"] else axis


def multiplied(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    """Of a matrix product. Operand 2 is a bias."""
    from_end = _from_end(node, index, axis)
    if index == 1 and attributes(node).get("transB"):
        from_end = -1 if from_end == -2 else -2
    is_summed = (index, from_end) in ((0, -1), (1, -2))
    return MIXED if is_summed else rank(y) + from_end


def convolved(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """With several groups the channels may hold a batch, so only one group surely mixes them."""
    if index > 0:
        return None
    return MIXED if axis == 1 and attributes(node)["group"] == 1 else axis


def per_sample(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return 0 if axis == 0 else MIXED


def recurrent(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """The input is [time, batch, features], and every result ends in [batch, hidden]."""
    if (index, axis) == (0, 0):
        return MIXED
    return rank(y) - 2 if axis == 1 else None
