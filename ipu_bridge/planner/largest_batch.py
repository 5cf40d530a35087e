"""Search for the largest batch that is estimated to fit."""

from __future__ import annotations

import bisect
from collections.abc import Callable

MAX_BATCH = 2**16


def largest_batch(fits: Callable[[int], bool]) -> int:
    """The largest batch that fits, or 0 if none does. Memory is assumed to grow with the batch."""
    low, high = 0, 1
    while high <= MAX_BATCH and fits(high):
        low, high = high, high * 4
    between = range(low + 1, min(high, MAX_BATCH + 1))
    return low + bisect.bisect(between, False, key=lambda batch: not fits(batch))
