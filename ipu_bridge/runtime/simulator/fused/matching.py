"""Look back from a group's last node. A graph's output ends a group."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.values import dtype, operands

# The name of a value that has been written.
Names = Callable[[ir.Value], str]


def inner(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's node, if it is of these types, computes in float32 and gives no output."""
    node = value.producer()
    if node is None or node.op_type not in op_types or value.is_graph_output():
        return None
    return node if dtype(value) == F32 else None


def private(value: ir.Value, *op_types: str) -> ir.Node | None:
    """As `inner`, for a value with one reader."""
    return inner(value, *op_types) if len(value.uses()) == 1 else None


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    a, b = operands(node)
    yield a, b
    yield b, a
