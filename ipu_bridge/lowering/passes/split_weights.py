"""Split a weight that is too big for one IPU, so that the planner can spread the pieces."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import MATRIX_PRODUCTS
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import (
    attributes,
    dims,
    is_constant,
    nbytes,
    operands,
    rank,
)

_PIECES_PER_LIMIT = 3  # smaller pieces pack better, and leave room for their temporaries
_MOST_PIECES = 256  # a weight that needs more fits no number of IPUs


def split_large_weights(graph: ir.Graph, limit: int) -> None:
    """Split the weights of more than `limit` bytes.

    Each piece gives whole columns or rows of the result, so no sum changes its order. Tied
    embeddings are split by rows for both of their uses, which then share the pieces.
    """
    tied = {operands(node)[1] for node in graph if attributes(node).get("transB")}
    rewrite(graph, functools.partial(_in_pieces, limit, tied))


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


def _spans(weight: ir.Value, axis: int, limit: int) -> list[slice]:
    count = min(dims(weight)[axis], -(-nbytes(weight) * _PIECES_PER_LIMIT // limit), _MOST_PIECES)
    edges = np.linspace(0, dims(weight)[axis], count + 1, dtype=int).tolist()
    return list(map(slice, edges, edges[1:]))


def _piece(g: Builder, weight: ir.Value, axis: int, span: slice) -> ir.Value:
    piece = g.slice(weight, {axis: span})
    piece.name = f"{weight.name or 'weight'}[{span.start}:{span.stop}]"
    return piece


def _looked_up_in_turn(g: Builder, node: ir.Node, spans: list[slice]) -> ir.Value:
    """Every piece is read, and the row is taken from the piece that has it.

    The first and the last piece are given any index outside the table, so that it is still refused.
    """
    table, indices = operands(node)
    rows = None
    for span in spans:
        own, is_earlier = g.sub(indices, span.start), g.op("Less", indices, span.start)
        if span is not spans[0]:
            own = g.where(is_earlier, 0, own)
        if span is not spans[-1]:
            own = g.where(g.op("Less", indices, span.stop), own, 0)
        found = g.gather(_piece(g, table, 0, span), own, 0)
        rows = found if rows is None else g.where(g.unsqueeze(is_earlier, [-1]), rows, found)
    assert rows is not None
    return rows


def _in_pieces(limit: int, tied: set[ir.Value], g: Builder, node: ir.Node) -> ir.Value | None:
    for place, axis, result_axis in _ways_to_split(node):
        inputs = operands(node)
        weight = inputs[place]
        if not is_constant(weight) or nbytes(weight) <= limit:
            continue
        if node.op_type == "Gather" and inputs[0] in tied and attributes(node)["axis"] == 0:
            return _looked_up_in_turn(g, node, _spans(weight, 0, limit))
        size, pieces = dims(weight)[axis], []
        for span in _spans(weight, axis, limit):
            own = list(inputs)
            own[place] = _piece(g, inputs[place], axis, span)
            bias_shape = (1, 1, *dims(own[2])) if len(own) == 3 else (1, 1)  # at least rank 2
            if bias_shape[result_axis] == size > 1:
                own[2] = g.slice(own[2], {result_axis: span})
            pieces.append(g.op(node.op_type, *own, **attributes(node)))
        return g.concat(pieces, result_axis)
    return None
