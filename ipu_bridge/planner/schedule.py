"""An order of the forward steps that keeps the peak of live memory low."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Sequence

from ipu_bridge.planner.liveness import lifetimes, live_bytes
from ipu_bridge.planner.steps import Buffer, Step


def schedule(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    """The source's order, which users know, unless a greedy order needs less memory."""
    by_node = {step.node: step for step in steps}
    needs = {step: [by_node[node] for node in step.node.predecessors()] for step in steps}
    orders = [_weights_late(order, needs) for order in (steps, _freeing_first(steps, needs))]
    if orders[0] == orders[1]:
        return orders[0]
    return min(orders, key=lambda order: live_bytes(lifetimes(order, outputs), len(order)).max())


def _freeing_first(steps: Sequence[Step], needs: dict[Step, list[Step]]) -> list[Step]:
    """A greedy order: prefer a step that adds no live memory, then the one that got ready last."""
    unread = Counter(buffer for step in steps for buffer in step.reads)
    waiting = {step: len(before) for step, before in needs.items()}
    followers: dict[Step, list[int]] = {step: [] for step in steps}
    for index, step in enumerate(steps):
        for before in needs[step]:
            followers[before].append(index)
    ready = [(True, 0, index) for index, step in enumerate(steps) if not waiting[step]]
    order: list[Step] = []
    while ready:
        order.append(steps[heapq.heappop(ready)[2]])
        unread.subtract(order[-1].reads)
        for index in followers[order[-1]]:
            step = steps[index]
            waiting[step] -= 1
            if not waiting[step]:
                freed = sum(b.size for b in step.reads if unread[b] == 1 and not b.is_weight)
                grows = sum(buffer.size for buffer in step.writes) > freed
                heapq.heappush(ready, (grows, -len(order), index))
    return order


def _weights_late(steps: Sequence[Step], needs: dict[Step, list[Step]]) -> list[Step]:
    """Move steps that read only weights to just before their first reader, and so to its IPU."""
    from_weights: dict[Step, int] = {}
    for index, step in enumerate(steps):
        given = (value for value in step.node.inputs if value and value.producer() is None)
        if all(v.const_value is not None for v in given) and all(
            s in from_weights for s in needs[step]
        ):
            from_weights[step] = index
    order: dict[Step, None] = {}
    for step in steps:
        if step not in from_weights:
            due: set[Step] = set()
            pending = [step]
            while pending:
                fresh = {s for s in needs[pending.pop()] if s not in order} - due
                due |= fresh
                pending += fresh
            order.update(dict.fromkeys([*sorted(due, key=from_weights.__getitem__), step]))
    return list({**order, **dict.fromkeys(from_weights)})
