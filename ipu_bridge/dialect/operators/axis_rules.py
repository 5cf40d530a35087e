"""Where an axis of an operand ends up in a result. Each function is an `AxisRule`."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect.operators.record import MIXED
from ipu_bridge.dialect.shapes import static_numbers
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
    """The axis keeps its number. If it keeps its size too, each position stays where it was."""
    return axis


def broadcasting(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return rank(y) + _from_end(node, index, axis)


def reshaped(node: ir.Node, index: int, axis: int, y: ir.Value) -> None:
    """Only the order of the flattened elements is kept."""
    return


def permuted(node: ir.Node, index: int, axis: int, y: ir.Value) -> int:
    return list(attributes(node)["perm"]).index(axis)


def flipped(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    return None if axis in attributes(node)["dimensions"] else axis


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
    if axis == 1:
        return MIXED if attributes(node)["group"] == 1 else None
    return windowed(node, index, axis, y)


def windowed(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """A spatial axis is followed only if each window is one element, in its own place."""
    attrs, spatial = attributes(node), axis - 2
    if spatial < 0:
        return axis
    if "kernel_shape" not in attrs:
        return MIXED
    is_single = attrs["kernel_shape"][spatial] == attrs["strides"][spatial] == 1
    return axis if is_single and not any(attrs["pads"][spatial :: rank(y) - 2]) else None


def resized(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    return axis if static_numbers(operands(node)[2])[axis] == 1 else None


def per_sample(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """With several groups the channels may hold a batch, as in a convolution."""
    if index > 0 or (axis == 1 and attributes(node)["num_groups"] > 1):
        return None
    return 0 if axis == 0 else MIXED


def recurrent(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    """The input is [time, batch, features], and every result ends in [batch, hidden]."""
    if (index, axis) == (0, 0):
        return MIXED
    is_weight = index in (1, 2, 3)
    return rank(y) - 2 if axis == 1 and not is_weight else None
