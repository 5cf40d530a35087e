"""Prove that a value's saturating changes nothing, as for the cube inside a GELU's tanh."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, HALF_MAX
from ipu_bridge.dialect.values import dtype, operands, scalar

# In half precision, these functions are constant beyond this magnitude.
_FLAT_FUNCTIONS, _FLAT_FROM = ("Tanh", "Sigmoid", "Erf", "Sign"), 20.0
_MOST_STEPS = 8


class _Sign(NamedTuple):
    """A value has the sign of `root`, or is not negative if that is None; or it is the opposite."""

    root: ir.Value | None
    is_opposite: bool


def is_flattened(value: ir.Value, magnitude: float = HALF_MAX, steps: int = _MOST_STEPS) -> bool:
    """Whether all that follows gives the same for any magnitude of the value from this one up."""
    if value.is_graph_output() or not steps or not value.uses():
        return False
    for node, index in value.uses():
        if _is_flat(node, index, magnitude):
            continue
        passed = min(_passed_on(node, index, magnitude), HALF_MAX)
        if not (passed > 0 and is_flattened(node.outputs[0], passed, steps - 1)):
            return False
    return True


def _is_flat(node: ir.Node, index: int, magnitude: float) -> bool:
    if node.op_type in ("Less", "Greater", "Equal"):
        threshold = scalar(node.inputs[1 - index])
        return threshold is not None and abs(threshold) < magnitude / 2
    if node.op_type == "Cast":
        return dtype(node.outputs[0]) == BOOL and magnitude >= _FLAT_FROM
    return node.op_type in _FLAT_FUNCTIONS and magnitude >= _FLAT_FROM


def _passed_on(node: ir.Node, index: int, magnitude: float) -> float:
    """The least magnitude of the result, if its sign cannot depend on the operand's size; or 0."""
    if node.op_type in ("Cast", "Neg"):
        return magnitude if dtype(node.outputs[0]).kind == "f" else 0
    if node.op_type not in ("Add", "Mul", "Div"):
        return 0
    value, other = operands(node)[index], operands(node)[1 - index]
    number, before = scalar(other), value.producer()
    if node.op_type == "Add":
        return magnitude if _sign(value) == _sign(other) else 0
    if node.op_type == "Div":
        return magnitude / abs(number) if number and index == 0 else 0
    is_cube = before is not None and before.op_type == "Mul" and set(before.inputs) == {other}
    return magnitude if is_cube and magnitude >= 1 else magnitude * abs(number or 0)


def _sign(value: ir.Value, steps: int = _MOST_STEPS) -> _Sign:
    if (number := scalar(value)) is not None:
        return _Sign(None, number < 0)
    node = value.producer()
    if node is None or not steps:
        return _Sign(value, False)
    if node.op_type in ("Mul", "Div"):
        a, b = (_sign(operand, steps - 1) for operand in operands(node))
        if a.root is b.root or a.root is None or b.root is None:
            root = None if a.root is b.root else a.root or b.root
            return _Sign(root, a.is_opposite != b.is_opposite)
    is_odd_power = node.op_type == "Pow" and (scalar(node.inputs[1]) or 0) % 2 == 1
    is_float_cast = node.op_type == "Cast" and dtype(operands(node)[0]).kind == "f"
    if is_odd_power or is_float_cast:
        return _sign(operands(node)[0], steps - 1)
    return _Sign(value, False)
