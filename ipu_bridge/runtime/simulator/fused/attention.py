"""`softmax(q k + mask) v` over heads, as MultiHeadAttention.

The kernel takes and gives tokens with their heads side by side. That pays only if the graph has
just moved the heads apart, since ONNX Runtime then cancels each pair of transposes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.base.dtypes import HALF_MAX
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import attributes, dims, operands, rank, scalar
from ipu_bridge.runtime.simulator.fused.matching import Names, either_order, private

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_KEYS_BY_TOKEN = (0, 3, 1, 2)


class _Scores(NamedTuple):
    queries: ir.Value  # [batch, heads, tokens, size]
    keys: ir.Value  # [batch, heads, size, tokens]
    scale: float
    mask: ir.Value | None


def attention(out: StandardGraph, name: Names, product: ir.Node) -> str | None:
    weights, values = operands(product)
    softmax = private(weights, "Softmax")
    if not softmax or rank(weights) != 4 or attributes(softmax)["axis"] != 3:
        return None
    if not (scores := _scores(operands(softmax)[0])):
        return None
    batch, heads, tokens, size = dims(product.outputs[0])
    parts = [scores.queries, scores.keys, values]
    if not all(_has_moved_heads(part, batch, heads) for part in parts):
        return None

    def by_token(value: ir.Value, order: tuple[int, ...]) -> str:
        moved = out.op("Transpose", name(value), perm=order)
        return out.reshape(moved, [batch, dims(value)[order[1]], -1])

    orders = (_SWAP_HEADS_AND_TOKENS, _KEYS_BY_TOKEN, _SWAP_HEADS_AND_TOKENS)
    given = list(map(by_token, parts, orders))
    if scores.mask is not None:
        full_rows = out.ints([1, 1, *dims(weights)[2:]])
        given += ["", "", out.op("Expand", name(scores.mask), full_rows)]
    mixed = out.op("MultiHeadAttention", *given, num_heads=heads, scale=scores.scale)
    apart = out.reshape(mixed, [batch, tokens, heads, size])
    return out.op("Transpose", apart, perm=_SWAP_HEADS_AND_TOKENS)


def _has_moved_heads(value: ir.Value, batch: int, heads: int) -> bool:
    fits = rank(value) == 4 and dims(value)[:2] == (batch, heads) and 0 not in dims(value)
    return fits and private(value, "Transpose") is not None


def _scores(value: ir.Value) -> _Scores | None:
    add = private(value, "Add")
    for scaled, mask in either_order(add) if add else [(value, None)]:
        unscaled, scale = _without_scale(scaled)
        if dims(unscaled) == dims(value) and (product := private(unscaled, "MatMul")):
            (queries, of_queries), (keys, of_keys) = map(_without_scale, operands(product))
            return _Scores(queries, keys, math.prod((scale, of_queries, of_keys)), mask)
    return None


def _without_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """The value before a moderate positive number scaled it, and that factor."""
    node = private(value, "Mul", "Div")
    for x, other in either_order(node) if node else ():
        number = scalar(other)
        if node and number and 1 / HALF_MAX < number < HALF_MAX and dims(x) == dims(value):
            if node.op_type == "Mul":
                return x, number
            if x is node.inputs[0]:
                return x, 1 / number
    return value, 1.0
