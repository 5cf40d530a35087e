"""Attention.

ONNX's function body repeats keys and values for each query head, and always guards against rows
that are masked entirely. Here the heads that share a key become rows of one product, and the guard
is left out where a constant mask shows that no row needs it.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F16, F32, I32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule


@rule("Attention")
def attention(
    g: Context,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: ir.Value | None = None,
    past_key: ir.Value | None = None,
    past_value: ir.Value | None = None,
    key_counts: ir.Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[ir.Value, ...]:
    if (past_key is None) != (past_value is None) or (past_key and key_counts):
        raise Refusal("it needs past_key and past_value together, and without nonpad_kv_seqlen")
    if qk_matmul_output_mode not in range(4):
        raise Refusal(f"its qk_matmul_output_mode {qk_matmul_output_mode} is not from 0 to 3")
    packed = rank(query) == 3
    query = split_heads(g, query, q_num_heads)
    key, value = split_heads(g, key, kv_num_heads), split_heads(g, value, kv_num_heads)
    if past_key and past_value:
        key, value = g.concat([past_key, key], 2), g.concat([past_value, value], 2)
    queries, keys = dims(query)[2], dims(key)[2]
    scores = scaled_scores(g, query, key, scale)
    capped = g.mul(g.op("Tanh", g.div(scores, softcap)), softcap) if softcap > 0 else scores

    reach = (left_window_size, 0 if is_causal else right_window_size)
    allowed = _visible(g, queries, keys, dims(past_key)[2] if past_key else 0, key_counts, *reach)
    bias = _bias(g, query, keys, mask, allowed)
    biased = capped if bias is None else g.add(capped, bias)
    weights = _softmax(g, biased, softmax_precision)
    if bias is not None:
        weights = _without_masked_rows(g, weights, bias)

    y = g.cast(weighted_values(g, weights, value), dtype(query))
    if packed:
        y = join_heads(g, y)
    return y, key, value, (scores, capped, biased, weights)[qk_matmul_output_mode]


def scaled_scores(g: Builder, query: ir.Value, key: ir.Value, scale: float | None) -> ir.Value:
    """The product of each query with each key, as [batch, head, query, key]."""
    batch, heads, queries, width = dims(query)
    _, groups, keys, _ = dims(key)
    if heads % groups:
        raise Refusal(f"its {heads} query heads cannot share {groups} key heads evenly")

    # Scaling the query first keeps the scores inside half precision's range.
    factor = 1 / math.sqrt(width) if scale is None else scale
    columns = g.transpose(key, [0, 1, 3, 2])
    scaled = g.mul(query, factor)
    rows = (batch, groups, heads // groups * queries)
    product = g.op("MatMul", g.reshape(scaled, [*rows, width]), columns)
    return g.reshape(product, [batch, heads, queries, keys])


def weighted_values(g: Builder, weights: ir.Value, value: ir.Value) -> ir.Value:
    """Each query's sum of the values, as [batch, head, query, feature]."""
    batch, heads, queries, keys = dims(weights)
    _, groups, _, width = dims(value)
    rows = g.reshape(
        g.cast(weights, dtype(value)), [batch, groups, heads // groups * queries, keys]
    )
    return g.reshape(g.op("MatMul", rows, value), [batch, heads, queries, width])


def join_heads(g: Builder, x: ir.Value) -> ir.Value:
    """The inverse of `split_heads`."""
    batch, heads, positions, width = dims(x)
    return g.reshape(g.transpose(x, [0, 2, 1, 3]), [batch, positions, heads * width])


def split_heads(g: Builder, x: ir.Value, heads: int | None) -> ir.Value:
    """Arrange `x` as [batch, head, position, feature]."""
    if rank(x) == 4:
        return x
    if rank(x) != 3 or not heads or dims(x)[2] % heads:
        raise Refusal(f"an operand of shape {dims(x)} does not divide into {heads} heads")
    return g.transpose(g.reshape(x, [*dims(x)[:2], heads, dims(x)[2] // heads]), [0, 2, 1, 3])


def _visible(
    g: Builder, queries: int, keys: int, past: int, counts: ir.Value | None, left: int, right: int
) -> list[ir.Value]:
    """The conditions under which a query sees a key. A negative window size is no limit."""
    position, key = g.const(np.arange(queries)[:, None], I32), g.const(np.arange(keys), I32)
    conditions = []
    if counts is None:
        position = g.add(position, past)
    else:
        counts = g.reshape(g.cast(counts, I32), [-1, 1, 1, 1])
        position = g.add(position, g.sub(counts, queries))
        conditions.append(g.op("Less", key, counts))
    if 0 <= left < queries + keys:
        conditions.append(g.op("Greater", key, g.sub(position, left + 1)))
    if 0 <= right < queries + keys:
        conditions.append(g.op("Less", key, g.add(position, right + 1)))
    return conditions


def _bias(
    g: Builder, query: ir.Value, keys: int, mask: ir.Value | None, allowed: list[ir.Value]
) -> ir.Value | None:
    """What is added to the scores: minus infinity where a key is hidden."""
    if mask is not None:
        mask = mask if dtype(mask) == BOOL else g.cast(mask, dtype(query))
        if rank(mask) and dims(mask)[-1] < keys:
            missing = [*dims(mask)[:-1], keys - dims(mask)[-1]]
            hidden = False if dtype(mask) == BOOL else -math.inf
            mask = g.concat([mask, g.full(missing, hidden, dtype(mask))], -1)
        if dtype(mask) == BOOL:
            allowed = [*allowed, mask]
            mask = None
    if not allowed:
        return mask
    visible = functools.reduce(functools.partial(g.op, "And"), allowed)
    return g.where(visible, g.const(0, dtype(query)) if mask is None else mask, -math.inf)


def _softmax(g: Builder, scores: ir.Value, precision: int | None) -> ir.Value:
    if precision not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or dtype(scores) != F16:
        return g.op("Softmax", scores, axis=3)
    with g.full_precision():
        return g.cast(g.op("Softmax", g.cast(scores, F32), axis=3), F16)


def _without_masked_rows(g: Builder, weights: ir.Value, bias: ir.Value) -> ir.Value:
    """Give zero weights to a query that sees no key, where Softmax would give NaN."""
    largest = g.reduce("ReduceMax", bias, [-1] if rank(bias) else [], keepdims=True)
    masked = g.op("Equal", largest, -math.inf)
    known = constant(masked)
    return weights if known is not None and not known.any() else g.where(masked, 0, weights)
