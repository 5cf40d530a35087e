"""Attention with a padding mask, with or without the projection of its input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I32
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.attention import (
    join_heads,
    scaled_scores,
    split_heads,
    weighted_values,
)
from ipu_bridge.lowering.rules.layout import stack
from ipu_bridge.lowering.rules.matmul import matmul
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN, refuse_if_used
from ipu_bridge.lowering.rules.microsoft.dynamic import matmul_integer_to_float

_MASK_FILTER = -10000.0  # what is added to the score of a masked key, by default


@rule("Attention", domain=DOMAIN)
def attention(
    g: Context,
    x: ir.Value,
    weights: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    past: ir.Value | None = None,
    attention_bias: ir.Value | None = None,
    past_sequence_length: ir.Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[ir.Value | None, ...]:
    refuse_if_used(
        past_sequence_length=past_sequence_length,
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
    )
    projected = _biased(g, matmul(g, x, weights), bias)
    query, key, value = _unpacked(g, projected, qkv_hidden_sizes, num_heads, past)
    masking = _masking(g, query, key, mask, mask_filter_value, unidirectional)
    y = _attend(g, query, key, value, scale, masking, attention_bias)
    return y, _present(g, key, value)


@rule("QAttention", domain=DOMAIN)
def quantized_attention(
    g: Context,
    x: ir.Value,
    weights: ir.Value,
    bias: ir.Value,
    x_scale: ir.Value,
    weight_scale: ir.Value,
    mask: ir.Value | None = None,
    x_zero: ir.Value | None = None,
    weight_zero: ir.Value | None = None,
    past: ir.Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[ir.Value | None, ...]:
    refuse_if_used(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(
        g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    query, key, value = _unpacked(g, projected, (), num_heads, past)
    masking = _masking(g, query, key, mask, mask_filter_value, unidirectional)
    return _attend(g, query, key, value, scale, masking), _present(g, key, value)


@rule("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    g: Context,
    query: ir.Value,
    key: ir.Value | None = None,
    value: ir.Value | None = None,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    attention_bias: ir.Value | None = None,
    past_key: ir.Value | None = None,
    past_value: ir.Value | None = None,
    past_sequence_length: ir.Value | None = None,
    cache_indirection: ir.Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
) -> tuple[ir.Value, ...]:
    refuse_if_used(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None or rank(query) != 3:
        raise Unsupported("its query, key and value are packed, which is a layout for GPUs")
    if (past_key is None) != (past_value is None):
        raise Refusal("it needs past_key and past_value together")
    if bias is not None:
        width = dims(query)[2]
        biases = g.split(bias, [width, width, dims(bias)[0] - 2 * width], 0)
        query = g.add(query, biases[0])
        if rank(key) == 3:  # keys and values that are split into heads have their bias already
            key, value = g.add(key, biases[1]), g.add(value, biases[2])
    query, key, value = (split_heads(g, x, num_heads) for x in (query, key, value))
    if unidirectional and 1 < dims(query)[2] != dims(key)[2]:
        raise Unsupported("it is unidirectional, but its queries and new keys differ in number")
    if past_key and past_value:
        key, value = g.concat([past_key, key], 2), g.concat([past_value, value], 2)
    masking = _masking(g, query, key, mask, mask_filter_value, unidirectional)
    return _attend(g, query, key, value, scale, masking, attention_bias), key, value


def _biased(g: Context, x: ir.Value, bias: ir.Value | None) -> ir.Value:
    return x if bias is None else g.add(x, bias)


def _unpacked(
    g: Context, projected: ir.Value, sizes: Sequence[int], heads: int, past: ir.Value | None
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The queries, and the keys and values after their past, each split into heads."""
    parts = g.split(projected, sizes or [dims(projected)[-1] // 3] * 3, -1)
    query, key, value = (split_heads(g, part, heads) for part in parts)
    if past is None:
        return query, key, value
    past_key, past_value = (g.reshape(half, dims(past)[1:]) for half in g.split(past, [1, 1], 0))
    return query, g.concat([past_key, key], 2), g.concat([past_value, value], 2)


def _present(g: Context, key: ir.Value, value: ir.Value) -> ir.Value | None:
    return stack(g, [key, value], 0) if g.wants(1) else None


def _attend(
    g: Context,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    scale: float,
    masking: ir.Value | None,
    bias: ir.Value | None = None,
) -> ir.Value:
    """A scale of zero stands for the usual one."""
    scores = scaled_scores(g, query, key, scale or None)
    weights = g.op("Softmax", _biased(g, _biased(g, scores, bias), masking), axis=3)
    return join_heads(g, weighted_values(g, weights, value))


def _masking(
    g: Context, query: ir.Value, key: ir.Value, mask: ir.Value | None, fill: float, causal: int
) -> ir.Value | None:
    """What is added to the scores. It is finite, so a query that sees no key gives no NaN."""
    (batch, _, queries, _), keys, element = dims(query), dims(key)[2], dtype(query)
    # In half precision, room is left for the score that is added.
    lowest = float(np.finfo(F16).min / 2 if element == F16 else np.finfo(F32).min)
    zero, masking = g.const(0, element), None
    if mask is not None:
        masking = g.where(_kept_keys(g, mask, batch, queries, keys), zero, max(fill, lowest))
    if causal and queries > 1:
        earlier = np.tri(queries, keys, keys - queries, dtype=bool)
        masking = g.where(earlier, masking or zero, lowest)
    return masking


def _kept_keys(g: Context, mask: ir.Value, batch: int, queries: int, keys: int) -> ir.Value:
    """Any form of the mask as a condition that broadcasts against the scores."""
    mask, shape = g.cast(mask, I32), dims(mask)
    if shape in ((batch,), (2 * batch,)):  # where each row ends, and then where each starts
        bounds = g.split(g.reshape(mask, [-1, 1, 1, 1]), [batch] * (shape[0] // batch), 0)
        position = np.arange(keys, dtype=I32)
        kept = g.op("Less", position, bounds[0])
        if len(bounds) == 1:
            return kept
        return g.op("And", kept, g.op("Greater", position + 1, bounds[1]))
    if shape == (batch, keys):
        return g.op("Greater", g.reshape(mask, [batch, 1, 1, keys]), 0)
    if shape == (batch, queries, keys):
        return g.op("Greater", g.unsqueeze(mask, [1]), 0)
    raise Unsupported(
        f"its mask has the shape {shape}, which is none of ({batch},), ({2 * batch},), "
        f"{(batch, keys)} and {(batch, queries, keys)}"
    )
