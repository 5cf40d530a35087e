"""Cut a chain of steps into stages, so that each fits and the slowest is as fast as can be."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ipu_bridge.base.dtypes import Array


@dataclass(frozen=True)
class Chain:
    """What each step costs in time and memory. Every sequence has an entry for each step."""

    cycles: Sequence[int]
    handover_cycles: Sequence[int]  # of a cut after the step
    resident: Sequence[Sequence[tuple[Hashable, int]]]  # bytes, which steps share by their key
    transient: Sequence[int]  # bytes, while the step runs

    def need(self, start: int, end: int) -> int:
        """The memory of a stage."""
        held = dict(item for items in self.resident[start:end] for item in items)
        return sum(held.values()) + max(self.transient[start:end])

    def reach(self, capacity: int) -> Array:
        """For each start, the end of the longest stage that fits."""
        count, end, held = len(self.cycles), 0, 0
        users: Counter[Hashable] = Counter()
        peaks: deque[int] = deque()  # the stage's steps with a larger transient than any later one
        ends = np.arange(count + 1)
        for start in range(count):
            end = max(end, start)
            while end < count:
                more = sum(size for key, size in self.resident[end] if not users[key])
                peak = max(self.transient[end], self.transient[peaks[0]] if peaks else 0)
                if held + more + peak > capacity:
                    break
                users.update(key for key, _ in self.resident[end])
                while peaks and self.transient[peaks[-1]] <= self.transient[end]:
                    peaks.pop()
                peaks.append(end)
                held, end = held + more, end + 1
            ends[start] = end
            if end > start:
                users.subtract(key for key, _ in self.resident[start])
                held -= sum(size for key, size in self.resident[start] if not users[key])
                if peaks[0] == start:
                    peaks.popleft()
        return ends


def fewest_stages(reach: Array) -> int | None:
    """The fewest stages that hold the chain, or None if some step does not fit even alone."""
    stages, start = 0, 0
    while start < len(reach) - 1:
        if reach[start] == start:
            return None
        stages, start = stages + 1, reach[start]
    return stages


def tightest_reach(chain: Chain, stages: int, capacity: int) -> Array:
    """`reach` at `capacity`, or else at about the least capacity that this many stages need."""

    def suffices(reach: Array) -> bool:
        return (fewest_stages(reach) or stages + 1) <= stages

    if suffices(reach := chain.reach(capacity)):
        return reach
    low, high = capacity, chain.need(0, len(chain.cycles))
    while high - low > max(1, high // 100):
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(chain.reach(middle)) else (middle, high)
    return chain.reach(high)


def balanced_cuts(chain: Chain, reach: Array, stages: int) -> list[int]:
    """The first step of each stage after the first. `reach` must allow this many stages."""
    elapsed = np.concatenate([[0], np.cumsum(chain.cycles)])
    finished = elapsed + np.array([0, *chain.handover_cycles[:-1], 0])
    positions = np.arange(len(elapsed))

    def cuts_within(limit: int) -> list[int] | None:
        # Of the places where the earlier stages can end, the latest is always the best start.
        can_end, starts = positions == 0, []
        for _ in range(stages):
            latest = np.maximum.accumulate(np.where(can_end, positions, -1))
            starts.append(start := np.concatenate([[-1], latest[:-1]]))
            can_end = (
                (start >= 0) & (positions <= reach[start]) & (finished - elapsed[start] <= limit)
            )
        cuts = [len(chain.cycles)]
        for start in reversed(starts[1:]):
            cuts.append(int(start[cuts[-1]]))
        return cuts[:0:-1] if can_end[-1] else None

    low, high = -1, int(finished.max())
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if cuts_within(middle) is None else (low, middle)
    return cuts_within(high) or []
