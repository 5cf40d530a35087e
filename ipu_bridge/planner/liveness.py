"""When each activation is alive, and a static place for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ipu_bridge.dialect.values import Array
from ipu_bridge.planner.steps import Buffer, Step

ALIGNMENT = 8
_STEPS_PER_BUCKET = 16


@dataclass(eq=False, slots=True)
class Lifetime:
    """Buffers that overwrite each other in place share one."""

    buffers: list[Buffer]
    size: int
    first: int
    last: int


def lifetimes(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Lifetime]:
    """What no step writes is there from the start, and `outputs` stay to the end."""
    last_read = {buffer: index for index, step in enumerate(steps) for buffer in step.reads}
    last_read.update(dict.fromkeys(outputs, len(steps)))
    of: dict[Buffer, Lifetime] = {}
    found = []

    def begin(buffer: Buffer, index: int) -> None:
        of[buffer] = Lifetime([buffer], buffer.size, index, last_read.get(buffer, index))
        found.append(of[buffer])

    for index, step in enumerate(steps):
        for buffer in step.reads:
            if not buffer.is_weight and buffer not in of:
                begin(buffer, 0)
        spent = next((b for b in step.overwritable if b in of and last_read[b] == index), None)
        if spent is not None:
            of[step.writes[0]] = shared = of[spent]
            shared.buffers.append(step.writes[0])
            shared.last = last_read.get(step.writes[0], index)
        for buffer in step.writes[spent is not None :]:
            begin(buffer, index)
    return found


def live_bytes(spans: Sequence[Lifetime], steps: int) -> Array:
    changes = np.zeros(steps + 2)
    np.add.at(changes, [span.first for span in spans], [span.size for span in spans])
    np.add.at(changes, [span.last + 1 for span in spans], [-span.size for span in spans])
    return np.cumsum(changes)[:steps]


def allocate(spans: Sequence[Lifetime]) -> dict[Lifetime, int]:
    """Offsets in one arena: the largest first, each in the lowest gap that is free for its life."""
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
