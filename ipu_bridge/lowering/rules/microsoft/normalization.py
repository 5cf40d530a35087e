"""Layer normalisation, fused with the residual sum or the embeddings before it."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ipu_bridge.base.dtypes import I32
from ipu_bridge.dialect.values import dims, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.idioms.norms import layer_norm
from ipu_bridge.lowering.idioms.small_weights import with_folding_barrier
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN
from ipu_bridge.lowering.rules.normalization import rms_normalization
from ipu_bridge.lowering.rules.quantization import dequantize


def _skip_sum(g: Context, x: ir.Value, skip: ir.Value, bias: ir.Value | None) -> ir.Value:
    if g.wants(1) or g.wants(2):
        raise Unsupported("its statistics are read, which ONNX Runtime gives only in training")
    return g.add(x if bias is None else g.add(x, bias), skip)


@rule("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_normalization(
    g: Context,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    shift: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[ir.Value | None, ...]:
    total = _skip_sum(g, x, skip, bias)
    return layer_norm(g, total, rank(total) - 1, epsilon, scale, shift), None, None, total


@rule("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_rms_normalization(
    g: Context,
    x: ir.Value,
    skip: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[ir.Value | None, ...]:
    total = _skip_sum(g, x, skip, bias)
    return rms_normalization(g, total, scale, epsilon=epsilon), None, None, total


@rule("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_normalization(
    g: Context,
    tokens: ir.Value,
    segments: ir.Value | None,
    word_table: ir.Value,
    position_table: ir.Value,
    segment_table: ir.Value | None,
    scale: ir.Value,
    shift: ir.Value,
    mask: ir.Value | None = None,
    positions: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # says only whether the second result is read
) -> tuple[ir.Value, ...]:
    tables = (word_table, position_table, segment_table)
    total = functools.reduce(g.add, _embeddings(g, tokens, positions, segments, tables))
    return layer_norm(g, total, 2, epsilon, scale, shift), _lengths(g, tokens, mask), total


@rule("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_normalization(
    g: Context,
    tokens: ir.Value,
    segments: ir.Value | None,
    word_table: ir.Value,
    position_table: ir.Value,
    segment_table: ir.Value | None,
    scale: ir.Value,
    shift: ir.Value,
    mask: ir.Value | None,
    *parameters: ir.Value | None,
    epsilon: float = 1e-12,
) -> tuple[ir.Value, ...]:
    """`parameters` are the steps of the three tables, the scale and the shift, then their zeros."""
    if len(parameters) != 10:
        raise Refusal(f"it has {len(parameters)} scales and zero points instead of 10")

    def real(levels: ir.Value, index: int) -> ir.Value:
        step, zero = parameters[index], parameters[index + 5]
        if step is None:
            raise Refusal("one of its quantised operands has no scale")
        return dequantize(g, levels, step, zero)

    tables = (word_table, position_table, segment_table)
    rows = _embeddings(g, tokens, None, segments, tables)
    total = functools.reduce(g.add, [real(levels, index) for index, levels in enumerate(rows)])
    y = layer_norm(g, total, 2, epsilon, real(scale, 3), real(shift, 4))
    return y, _lengths(g, tokens, mask)


def _embeddings(
    g: Context,
    tokens: ir.Value,
    positions: ir.Value | None,
    segments: ir.Value | None,
    tables: tuple[ir.Value, ir.Value, ir.Value | None],
) -> list[ir.Value]:
    """The rows of the word table, the position table and, if there is one, the segment table."""
    word_table, position_table, segment_table = tables
    if rank(tokens) != 2:
        raise Refusal(f"its input_ids have the shape {dims(tokens)}, not [batch, sequence]")
    if (segments is None) != (segment_table is None):
        raise Refusal("it needs segment_ids and segment_embedding together")

    def look_up(table: ir.Value, indices: ir.Value) -> ir.Value:
        return g.gather(with_folding_barrier(g, table), indices, 0)

    length, known = dims(tokens)[1], dims(position_table)[0]
    rows = [look_up(word_table, tokens)]
    if positions is not None:
        rows.append(look_up(position_table, positions))
    elif length <= known:
        rows.append(g.slice(position_table, {0: slice(length)}))
    else:
        raise Refusal(
            f"it is given {length} tokens, but has embeddings for {known} positions",
            "Use shorter sequences.",
        )
    if segments and segment_table:
        rows.append(look_up(segment_table, segments))
    return rows


def _lengths(g: Context, tokens: ir.Value, mask: ir.Value | None) -> ir.Value:
    """How many tokens of each row the mask keeps. Without a mask ONNX Runtime gives zeros."""
    if mask is None:
        return g.full(dims(tokens)[:1], 0, I32)
    return g.reduce("ReduceSum", g.cast(g.op("Equal", mask, 1), I32), [1])
