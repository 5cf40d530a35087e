"""Search for the largest batch that is estimated to fit."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import replace

from ipu_bridge.compiler.building import largest_variant
from ipu_bridge.compiler.request import Request
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.source import Source
from ipu_bridge.planner.report import Report

MAX_BATCH = 2**16


def largest_batch(source: Source, request: Request) -> tuple[int, Report]:
    """The largest first dimension that fits, or 0, and the report for it or for one sample."""
    free = [spec.has_free_batch for spec in request.declared.values()]
    if not any(free):
        raise OptionError("No input has a free first dimension, so the batch cannot change.")

    def report_at(request: Request, batch: int) -> Report:
        inputs = tuple(
            spec.with_size(0, batch) if is_free and spec.shape else spec
            for spec, is_free in zip(request.batching.inputs, free, strict=True)
        )
        resized = replace(request, batching=replace(request.batching, inputs=inputs))
        return largest_variant(source, resized.with_options(batch_size=None)).report

    # "auto" would go on adding IPUs, so hold on to the number that one sample needs.
    request = request.with_options(num_ipus=report_at(request, 1).num_ipus)
    batch = _largest(lambda batch: report_at(request, batch).fits)
    return batch, report_at(request, max(batch, 1))


def _largest(fits: Callable[[int], bool]) -> int:
    """Memory is taken to grow with the batch."""
    low, high = 0, 1
    while high <= MAX_BATCH and fits(high):
        low, high = high, high * 4
    between = range(low + 1, min(high, MAX_BATCH + 1))
    return low + bisect.bisect(between, False, key=lambda batch: not fits(batch))
