"""The most likely sequence of tags, as a CRF layer decodes it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.full_precision import full_precision
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.counted_loop import counted_loop

_START_ROW, _STOP_ROW = np.int64(-1), np.int64(-2)  # of the transitions


@rule("viterbi_decode")
@full_precision
def viterbi_decode(
    g: Emitter,
    emissions: ir.Value,
    transitions: ir.Value,
    lengths: ir.Value,
    *,
    include_bos_eos_tag: bool = True,
) -> tuple[ir.Value, ir.Value | None]:
    """Every step is computed, so only the last cut, to the longest length, depends on the data."""
    lengths = g.reshape(g.cast(lengths, I64), [-1, 1])
    steps = g.size(emissions, 1)

    def advance(step: ir.Value, scores: ir.Value) -> list[ir.Value]:
        candidates = g.op("Add", g.unsqueeze(scores, [2]), transitions)
        best = g.op("ReduceMax", candidates, [1], keepdims=0)
        advanced = g.op("Add", best, g.op("Gather", emissions, step, axis=1))
        is_running = g.op("And", g.op("Greater", step, 0), g.op("Less", step, lengths))
        kept = g.op("Where", is_running, advanced, scores)
        return [kept, g.op("ArgMax", candidates, axis=1, keepdims=0)] if g.wants(1) else [kept]

    scores = g.op("Gather", emissions, np.int64(0), axis=1)
    if include_bos_eos_tag:
        scores = g.op("Add", scores, g.op("Gather", transitions, _START_ROW))
    scores, *previous_tags = counted_loop(g, steps, advance, scores)
    if include_bos_eos_tag:
        stopped = g.op("Add", scores, g.op("Gather", transitions, _STOP_ROW))
        scores = g.op("Where", g.op("Greater", lengths, 0), stopped, scores)
    best = g.op("ReduceMax", scores, [1], keepdims=0)
    if not g.wants(1):
        return best, None
    path = _traced_back(g, g.op("ArgMax", scores, axis=1), previous_tags[0], lengths, steps)
    longest = g.reshape(g.op("ReduceMax", lengths), [1])
    return best, g.op("Slice", path, [0], longest, [1])


legacy("viterbi_decode", "Input Transition Length", "Scores Path")


def _traced_back(
    g: Emitter, last_tag: ir.Value, previous_tags: ir.Value, lengths: ir.Value, steps: ir.Value
) -> ir.Value:
    """`previous_tags` is [step, row, tag]. The path is [row, step], and 0 past a row's length."""
    last_step = g.scalar(g.op("Sub", steps, 1), I64)

    def step_back(trip: ir.Value, tag: ir.Value) -> list[ir.Value]:
        step = g.op("Sub", last_step, trip)
        is_inside = g.op("Less", step, lengths)
        previous = g.op("GatherElements", g.op("Gather", previous_tags, step), tag, axis=1)
        return [g.op("Where", is_inside, previous, tag), g.op("Where", is_inside, tag, 0)]

    _, backwards = counted_loop(g, steps, step_back, last_tag)
    path = g.transpose(g.op("Squeeze", backwards, [2]), [1, 0])
    return g.op("Slice", path, [-1], [-(2**62)], [1], [-1])
