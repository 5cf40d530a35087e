"""Split a weight that is too big for one IPU, so that the planner can spread the pieces."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank

_PIECES_PER_LIMIT = 3  # smaller pieces pack better, and leave room for their temporaries


def split_large_weights(graph: ir.Graph, limit: int) -> None:
    """Split the weights of more than `limit` bytes.

    Each piece gives whole columns or rows of the result, so no sum changes its order.
    """
    rewrite(graph, functools.partial(_in_pieces, limit))


def _ways_to_split(node: ir.Node) -> list[tuple[int, int, int]]:
    """The possible splits, as (operand, the operand's axis, the result's axis)."""
    attrs = attributes(node)
    if node.op_type == "Gather":
        last = rank(operands(node)[0]) - 1
        if attrs["axis"] != last:
            return [(0, -1, -1)]
        return [(0, 0, 0)] if last > 0 else []
    if node.op_type in MATRIX_PRODUCTS:
        return [(1, 0 if attrs.get("transB") else -1, -1), (0, -2, -2)]
    return []


def _in_pieces(limit: int, g: Builder, node: ir.Node) -> ir.Value | None:
    for place, axis, result_axis in _ways_to_split(node):
        inputs = operands(node)
        weight = constant(inputs[place])
        if weight is None or weight.nbytes <= limit:
            continue
        size, pieces = weight.shape[axis], []
        count = min(size, -(-weight.nbytes * _PIECES_PER_LIMIT // limit))
        edges = np.linspace(0, size, count + 1, dtype=int).tolist()
        for span in map(slice, edges, edges[1:]):
            own = list(inputs)
            own[place] = g.slice(inputs[place], {axis: span})
            own[place].name = f"{inputs[place].name or 'weight'}[{span.start}:{span.stop}]"
            bias_shape = (1, 1, *dims(own[2])) if len(own) == 3 else (1, 1)  # at least rank 2
            if bias_shape[result_axis] == size > 1:
                own[2] = g.slice(own[2], {result_axis: span})
            pieces.append(g.op(node.op_type, *own, **attributes(node)))
        return g.concat(pieces, result_axis)
    return None
