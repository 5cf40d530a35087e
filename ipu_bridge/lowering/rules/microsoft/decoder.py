"""The attention of decoders: rotary positions, and grouped queries over a cache of keys."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.attention import (
    join_heads,
    scaled_scores,
    split_heads,
    weighted_values,
)
from ipu_bridge.lowering.rules.indexing import take_along
from ipu_bridge.lowering.rules.layout import stack
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN, refuse_if_used


@rule("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    g: Context,
    x: ir.Value,
    positions: ir.Value,
    cosines: ir.Value,
    sines: ir.Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> ir.Value:
    refuse_if_used(scale=scale != 1, is_packed_batching=is_packed_batching)
    turned = 2 * dims(cosines)[1]
    heads = split_heads(g, x, num_heads if rotary_embedding_dim else dims(x)[-1] // turned)
    if turned != (rotary_embedding_dim or dims(heads)[3]):
        raise Unsupported(
            f"its caches of shape {dims(cosines)} do not fit the features that it turns"
        )
    if rank(positions) < 2:  # the position of the first token
        positions = _counting_from(g, positions, dims(heads)[2])
    y = _rotated(g, heads, positions, cosines, sines, interleaved)
    return join_heads(g, y) if rank(x) == 3 else y


@rule("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    g: Context,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    past_key: ir.Value | None,
    past_value: ir.Value | None,
    last_positions: ir.Value,
    total_length: ir.Value,
    cosines: ir.Value | None = None,
    sines: ir.Value | None = None,
    position_ids: ir.Value | None = None,
    attention_bias: ir.Value | None = None,
    *others: ir.Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[ir.Value, ...]:
    """The size of the cache is static, while how much of it each row fills is not."""
    refuse_if_used(
        position_ids=position_ids, smooth_softmax=smooth_softmax > 0, qk_output=qk_output
    )
    if any(others):
        raise Unsupported("its inputs from head_sink on are not supported")
    if key and value:
        query = split_heads(g, query, num_heads)
        key, value = split_heads(g, key, kv_num_heads), split_heads(g, value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = g.split(split_heads(g, query, sum(counts)), counts, 1)
    batch, _, queries, _ = dims(query)
    total = g.number(total_length, "total_sequence_length")
    stored = dims(past_key)[2] if past_key else 0
    if dims(key)[2] != queries or not queries <= total <= stored + queries:
        raise Unsupported(
            f"its total_sequence_length {total} does not fit {queries} queries, "
            f"{dims(key)[2]} new keys and {stored} past ones"
        )

    # A first prompt starts at zero, and may be padded. Later tokens end at their row's end.
    ends = g.add(g.reshape(g.cast(last_positions, I32), [batch, 1]), 1)
    starts = g.const([[0]], I32) if total == queries else g.sub(ends, queries)
    positions = _counting_from(g, starts, queries)
    if do_rotary:
        if cosines is None or sines is None:
            raise Refusal("it has do_rotary, but lacks cos_cache or sin_cache")
        query = _rotated(g, query, positions, cosines, sines, rotary_interleaved)
        key = _rotated(g, key, positions, cosines, sines, rotary_interleaved)
    size = max(total, stored)
    key, value = _cache(g, past_key, key, starts, size), _cache(g, past_value, value, starts, size)

    used = {2: slice(total)}
    scores = scaled_scores(g, query, g.slice(key, used), scale or None)
    if softcap > 0:
        scores = g.mul(g.op("Tanh", g.div(scores, softcap)), softcap)
    if attention_bias is not None:
        scores = g.add(scores, g.slice(attention_bias, {3: slice(total)}))
    visible = _visible(g, positions, ends, total, local_window_size)
    hiding = g.where(visible, g.const(0, dtype(scores)), -math.inf)
    weights = g.op("Softmax", g.add(scores, hiding), axis=3)
    if 0 <= local_window_size < total:  # a window may lie wholly in the padding
        weights = g.where(visible, weights, 0)
    return join_heads(g, weighted_values(g, weights, g.slice(value, used))), key, value


def _counting_from(g: Context, starts: ir.Value, count: int) -> ir.Value:
    """A row of consecutive positions for each start."""
    return g.add(g.reshape(starts, [-1, 1]), np.arange(count, dtype=dtype(starts)))


def _rotated(
    g: Context,
    x: ir.Value,
    positions: ir.Value,
    cosines: ir.Value,
    sines: ir.Value,
    interleaved: int,
) -> ir.Value:
    """Turn pairs of each head's first features by the angles of their positions."""
    cos, sin = (g.unsqueeze(g.gather(table, positions, 0), [1]) for table in (cosines, sines))
    pairs = dims(cosines)[1]
    turned, rest = g.split(x, [2 * pairs, dims(x)[3] - 2 * pairs], 3)
    if interleaved:
        real, imaginary = (g.slice(turned, {3: slice(first, None, 2)}) for first in (0, 1))
    else:
        real, imaginary = g.split(turned, [pairs, pairs], 3)
    parts = [
        g.sub(g.mul(real, cos), g.mul(imaginary, sin)),
        g.add(g.mul(real, sin), g.mul(imaginary, cos)),
    ]
    joined = g.reshape(stack(g, parts, 4), dims(turned)) if interleaved else g.concat(parts, 3)
    return g.concat([joined, rest], 3)


def _cache(
    g: Context, past: ir.Value | None, new: ir.Value, starts: ir.Value, size: int
) -> ir.Value:
    """Each row's past up to its start, then its new entries, then zeros."""
    batch, heads, count, width = dims(new)
    if past is None or size == count:
        return new
    zeros = g.full([batch, heads, 1, width], 0, dtype(new))
    slot = np.arange(size, dtype=I32)
    after = g.add(g.op("Min", g.sub(slot, starts), count), dims(past)[2])
    sources = g.unsqueeze(g.where(g.op("Less", slot, starts), slot, after), [1, 3])
    entries = g.concat([past, new, zeros], 2)
    return take_along(g, entries, sources, 2, (batch, heads, size, width))


def _visible(g: Context, positions: ir.Value, ends: ir.Value, keys: int, window: int) -> ir.Value:
    """Which keys each query sees. The padding of a prompt is hidden."""
    limits = g.unsqueeze(g.add(positions, 1), [1, 3])
    slot = np.arange(keys, dtype=I32)
    visible = g.op("Less", slot, g.op("Min", limits, g.unsqueeze(ends, [1, 3])))
    if 0 <= window < keys:
        return g.op("And", visible, g.op("Greater", slot + window + 1, limits))
    return visible
