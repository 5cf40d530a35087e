"""Counts of n-grams in rows of integer tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I32, Array
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule


@rule("TfIdfVectorizer")
def tf_idf(
    g: Context,
    x: ir.Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> ir.Value:
    if pool_strings:
        raise Unsupported("it works on strings, which the IPU does not have")
    if mode not in ("TF", "IDF", "TFIDF"):
        raise Refusal(f"its mode {mode!r} is not 'TF', 'IDF' or 'TFIDF'")
    if len(set(ngram_indexes)) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise Refusal("its ngram_indexes are not distinct positions")
    rows = g.unsqueeze(x, [0]) if rank(x) == 1 else x
    batch, _ = dims(rows)
    pools = np.split(np.array(pool_int64s, dtype(x)), ngram_counts)[1:]
    if sum(len(pool) // n for n, pool in enumerate(pools, 1)) != len(ngram_indexes) or any(
        len(pool) % n for n, pool in enumerate(pools, 1)
    ):
        raise Refusal("its ngram_counts do not divide its pool into one n-gram for each index")
    with g.full_precision():
        columns = []
        for n, pool in enumerate(pools, 1):
            counts = g.full([batch, len(pool) // n], 0, F32)
            if pool.size and min_gram_length <= n <= max_gram_length:
                gaps = range(1, min(max_skip_count + 2, dims(rows)[1])) if n > 1 else [1]
                found = (_occurrences(g, rows, pool.reshape(-1, n), gap) for gap in gaps)
                counts = functools.reduce(g.add, found, counts)
            columns.append(counts)
        # A position that no n-gram names reads the zeros at the end.
        table = g.concat([*columns, g.full([batch, 1], 0, F32)], 1)
        g.reserve([max(ngram_indexes) + 1], I32)
        sources = np.full(max(ngram_indexes) + 1, dims(table)[1] - 1, I32)
        sources[list(ngram_indexes)] = np.arange(dims(table)[1] - 1)
        table = g.op("Min", table, 1) if mode == "IDF" else table
        table = g.mul(table, [*weights, 0]) if weights and mode != "TF" else table
    return g.reshape(g.gather(table, sources, 1), [*dims(x)[:-1], len(sources)])


def _occurrences(g: Context, rows: ir.Value, grams: Array, gap: int) -> ir.Value:
    """How often each row holds each n-gram, with its tokens `gap` apart."""
    places = dims(rows)[1] - (grams.shape[1] - 1) * gap
    if places < 1:
        return g.const(0, F32)
    tokens = g.unsqueeze(rows, [2])
    matches = [
        g.op("Equal", g.slice(tokens, {1: slice(i * gap, i * gap + places)}), column.copy())
        for i, column in enumerate(grams.T)
    ]
    whole = functools.reduce(functools.partial(g.op, "And"), matches)
    return g.reduce("ReduceSum", g.cast(whole, F32), [1])
