"""Remove dead and duplicate nodes."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.dialect.rewrite import remove_if_dead, replace_node
from ipu_bridge.dialect.values import (
    add_origins,
    constant,
    dims,
    dtype,
    is_constant,
    is_pinned,
    layout,
    origins,
)


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in list(reversed(graph)):
        remove_if_dead(node)


def merge_duplicates(graph: ir.Graph) -> None:
    """Merge nodes that compute the same, and constants that are views of the same memory.

    The contents of weights are never compared, because that would be slow.
    """
    constants: dict[Hashable, ir.Value] = {}
    merged: dict[ir.Value, ir.Value] = {}
    nodes: dict[Hashable, ir.Node] = {}
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is not None and is_constant(value):
                if value not in merged:
                    merged[value] = constants.setdefault(_identity(value), value)
                if merged[value] is not value:
                    node.replace_input_with(index, merged[value])
        if not OPERATORS[node.op_type].pure:
            continue
        attributes = sorted((name, repr(a.value)) for name, a in node.attributes.items())
        key = (node.op_type, tuple(node.inputs), tuple(attributes), is_pinned(node))
        first = nodes.setdefault(key, node)
        if first is not node:
            add_origins(first, origins(node))
            replace_node(node, first.outputs)


def _identity(value: ir.Value) -> Hashable:
    data = constant(value)
    content = data.tobytes() if data is not None and data.size == 1 else layout(value)
    return dtype(value), dims(value), content
