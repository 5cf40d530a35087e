"""When each activation is alive, and a static place for it."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.planner.steps import Buffer, Step

ALIGNMENT = 8
_STEPS_PER_BUCKET = 16
_MANY_ALIVE = 64  # with more tensors alive, comparing each with its neighbours is too slow


@dataclass(eq=False, slots=True)
class Lifetime:
    """The steps during which some memory is in use. Buffers computed in place share a lifetime."""

    buffers: list[Buffer]
    size: int
    first: int
    last: int


def lifetimes(
    steps: Sequence[Step], outputs: Collection[Buffer], state: Collection[Buffer] = ()
) -> list[Lifetime]:
    """The lifetime of every activation. Weights and `state` are always alive, and have none.

    A buffer that no step writes is alive from the start, and `outputs` stay alive to the end.
    """
    last_read = {buffer: index for index, step in enumerate(steps) for buffer in step.reads}
    last_read.update(dict.fromkeys(outputs, len(steps)))
    of: dict[Buffer, Lifetime] = {}
    found = []

    def begin(buffer: Buffer, index: int) -> None:
        of[buffer] = Lifetime([buffer], buffer.size, index, last_read.get(buffer, index))
        found.append(of[buffer])

    for index, step in enumerate(steps):
        for buffer in step.reads:
            if not buffer.is_weight and buffer not in of and buffer not in state:
                begin(buffer, 0)
        spent = next((b for b in step.overwritable if b in of and last_read[b] == index), None)
        if spent is not None:
            of[step.writes[0]] = shared = of[spent]
            shared.buffers.append(step.writes[0])
            shared.last = last_read.get(step.writes[0], index)
        for buffer in step.writes if spent is None else step.writes[1:]:
            begin(buffer, index)
    return found


def live_bytes(spans: Sequence[Lifetime], steps: int) -> Array:
    changes = np.zeros(steps + 2)
    np.add.at(changes, [span.first for span in spans], [span.size for span in spans])
    np.add.at(changes, [span.last + 1 for span in spans], [-span.size for span in spans])
    return np.cumsum(changes)[:steps]


def allocate(spans: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """An offset in one arena for each lifetime, so that none that are alive together overlap."""
    births, deaths = np.sort([s.first for s in spans]), np.sort([s.last for s in spans])
    alive = np.arange(len(spans)) + 1 - np.searchsorted(deaths, births)
    return _earliest_first(spans) if alive.max(initial=0) > _MANY_ALIVE else _largest_first(spans)


def _earliest_first(spans: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """Place them in order of time, each in the lowest gap that is free at its first step."""
    offsets: dict[Lifetime, int] = {}
    gaps = [(0, sum(span.size + ALIGNMENT for span in spans))]
    held: list[tuple[int, int, int]] = []  # last step, start, end
    for span in sorted(spans, key=lambda span: span.first):
        while held and held[0][0] < span.first:
            _, start, end = heapq.heappop(held)
            at = bisect.bisect(gaps, (start, end))
            if at < len(gaps) and gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                start = gaps.pop(at := at - 1)[0]
            gaps.insert(at, (start, end))
        size = max(1, -(-span.size // ALIGNMENT)) * ALIGNMENT
        at, (start, end) = next((i, g) for i, g in enumerate(gaps) if g[1] - g[0] >= size)
        gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
        offsets[span] = start
        heapq.heappush(held, (span.last, start, start + size))
    return offsets


def _largest_first(spans: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """Place the largest first, each in the lowest gap free for its life. This packs tighter."""
    offsets: dict[Lifetime, int] = {}
    buckets: defaultdict[int, list[Lifetime]] = defaultdict(list)  # by time, to find neighbours
    for span in sorted(spans, key=lambda span: -span.size):
        covered = range(span.first // _STEPS_PER_BUCKET, span.last // _STEPS_PER_BUCKET + 1)
        taken = {
            (offsets[other], other.size)
            for bucket in covered
            for other in buckets[bucket]
            if other.first <= span.last and span.first <= other.last
        }
        offset = 0
        for start, size in sorted(taken):
            if offset + span.size <= start:
                break
            offset = max(offset, -(-(start + size) // ALIGNMENT) * ALIGNMENT)
        offsets[span] = offset
        for bucket in covered:
            buckets[bucket].append(span)
    return offsets
