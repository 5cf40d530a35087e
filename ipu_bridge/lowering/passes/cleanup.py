"""Remove dead and duplicate nodes."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir
import xxhash

from ipu_bridge.base.dtypes import Array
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

_HIDDEN = -1e4


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in list(reversed(graph)):
        remove_if_dead(node)


def merge_duplicates(graph: ir.Graph) -> None:
    """Merge nodes that compute the same, and constants that are views of the same memory.

    The contents of weights are never compared, because that would be slow. Those of masks are,
    since each layer of attention folds a copy of its own.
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
    if data is not None and (data.size == 1 or _is_mask(value, data)):
        return dtype(value), dims(value), xxhash.xxh3_128_digest(data.tobytes())
    return dtype(value), dims(value), layout(value)


def _is_mask(value: ir.Value, data: Array) -> bool:
    """Whether it is added to scores, to hide some from a softmax."""
    is_added = any(node.op_type == "Add" for node in value.consumers())
    is_whole = data.ndim > 1 and data.size > 0 and data.flags.c_contiguous
    return is_added and is_whole and data.dtype.kind == "f" and data.min() <= _HIDDEN
