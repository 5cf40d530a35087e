"""Where a half value can overflow, where it is meant to, and where an overflow stays visible."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, HALF_MAX
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.operators import MOVEMENT, Results, operators_with
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, operands

# Half precision rounds to 65504 whatever is less than this beyond it.
ROUNDING_MARGIN = 16.0

_NEVER_OVERFLOW = operators_with(Results.BOUNDED) | operators_with(Results.NO_OVERFLOW)
_WITHIN_ONE = operators_with(Results.BOUNDED)
_PASS_MASKS_ON = MOVEMENT | {"Add", "Cast", "Clip", "Max", "Min", "Mul", "Neg", "Sub", "Where"}
# If any element of any operand is not finite, some element of the result is not.
_SPREAD_INFINITY = frozenset(
    {"Add", "Sub", "Mul", "Neg", "MatMul", "Gemm", "GroupNormalization", "Gelu", "GeluErf", "Swish"}
    | {"ReduceSum", "GlobalAveragePool", "Concat", "Identity", "Reshape", "Transpose"}
)


def can_overflow(node: ir.Node) -> bool:
    """Whether operands in half precision's range can give a result that rounds to beyond it."""
    match node.op_type:
        case "Add" | "Sub":
            return not any(_bound(value) < ROUNDING_MARGIN for value in operands(node))
        case "Mul":
            return not any(_bound(value) <= 1 for value in operands(node))
        case "Div":
            divisor = constant(node.inputs[1])
            return divisor is None or not np.abs(unrepeated(divisor)).min(initial=np.inf) >= 1
        case "LeakyRelu":
            return abs(attributes(node).get("alpha", 0)) > 1
        case "Cast":
            source = dtype(operands(node)[0])
            return source != F16 and source.itemsize > 1
    return node.op_type not in _NEVER_OVERFLOW


def adds_zeros_and_infinities(node: ir.Node) -> bool:
    """As a causal mask does. Such a sum is exact, so it needs neither rounding nor saturating."""
    masks = [constant(value) for value in operands(node)] if node.op_type == "Add" else []
    return any(data is not None and np.isin(unrepeated(data), (0, -np.inf)).all() for data in masks)


def _bound(value: ir.Value) -> float:
    """A magnitude that the value does not pass, as far as its own node shows."""
    if (data := constant(value)) is not None:
        return float(np.abs(unrepeated(data)).max(initial=0))
    node = value.producer()
    return 1 if node is not None and node.op_type in _WITHIN_ONE else np.inf


def masking_nodes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes that take an attention mask to a Softmax, and whose saturating does no harm."""
    members, to_softmax = set(nodes), set[ir.Node]()
    for node in reversed(nodes):
        if node.op_type in _PASS_MASKS_ON and all(
            not value.is_graph_output()
            and all(
                user.op_type == "Softmax" or user in to_softmax or user not in members
                for user in value.consumers()
            )
            for value in node.outputs
        ):
            to_softmax.add(node)
    found: set[ir.Node] = set()
    for node in nodes:
        if node in to_softmax and any(
            value.producer() in found or _is_mask(value, node) for value in operands(node)
        ):
            found.add(node)
    return found


def _is_mask(value: ir.Value, user: ir.Node) -> bool:
    """A constant at the end of the range, or an input that is added to many rows of scores."""
    if constant(value) is not None:
        return dtype(value).kind == "f" and _bound(value) >= HALF_MAX
    if user.op_type != "Add" or dims(value) == dims(user.outputs[0]):
        return False
    while (node := value.producer()) is not None and node.op_type in MOVEMENT:
        value = operands(node)[0]
    return value.is_graph_input()


def spreading_reader(value: ir.Value, excluded: Collection[ir.Node]) -> ir.Node | None:
    """A reader whose half result cannot be all finite unless the value is."""
    for node, index in value.uses():
        if node in excluded or dtype(node.outputs[0]) != F16:
            continue
        if node.op_type in _SPREAD_INFINITY or (node.op_type, index) == ("Div", 0):
            return node
        if (node.op_type, index) == ("Conv", 0):
            attrs = attributes(node)
            if max((*attrs.get("strides", ()), *attrs.get("dilations", ()), 1)) == 1:
                return node
    return None
