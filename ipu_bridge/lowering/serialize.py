"""Split a weight that is too big for one IPU, so that the planner can spread the pieces."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank

_PIECES_PER_LIMIT = 3  # smaller pieces pack better, and leave room for their temporaries


def serialize_large_weights(graph: ir.Graph, limit: int) -> None:
    """The pieces are columns of the result, so no sum changes its order."""
    rewrite(graph, functools.partial(_in_pieces, limit))


def _in_pieces(limit: int, g: Builder, node: ir.Node) -> ir.Value | None:
    if node.op_type not in ("Gather", "Gemm", "MatMul"):
        return None
    inputs, attrs, y = operands(node), attributes(node), node.outputs[0]
    place = int(node.op_type != "Gather")
    weight = constant(inputs[place])
    axis = 0 if attrs.get("transB") else rank(inputs[place]) - 1
    if weight is None or weight.nbytes <= limit or attrs.get("axis") == axis:
        return None
    columns = dims(y)[-1]
    count = min(columns, -(-weight.nbytes * _PIECES_PER_LIMIT // limit))
    edges, pieces = np.linspace(0, columns, count + 1, dtype=int).tolist(), []
    for span in map(slice, edges, edges[1:]):
        own = list(inputs)
        own[place] = g.slice(inputs[place], {axis: span})
        own[place].name = f"{inputs[place].name or 'weight'}[{span.start}:{span.stop}]"
        if len(own) == 3 and dims(own[2])[-1:] == (columns,):
            own[2] = g.slice(own[2], {-1: span})
        pieces.append(g.op(node.op_type, *own, **attrs))
    return g.concat(pieces, -1)
