"""Foresee that loops will pass the limit on nodes, without unrolling them up to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from ipu_bridge.dialect import traversal
from ipu_bridge.dialect.values import constant
from ipu_bridge.errors import Refusal

_TRIPS_FOR_A_TREND = 3


def too_long(trips: str, limit: int) -> Refusal:
    return Refusal(
        f"unrolling its {trips} trips would pass the limit of {limit:,} nodes",
        "Use fewer trips, or compile the body alone and loop on the host.",
    )


def copied_from(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def keeps_going(body: ir.Graph) -> bool:
    """Whether the condition that a Loop's body gives is true, or the one that it was given."""
    value = copied_from(body.outputs[0])
    if value is None or value is body.inputs[1]:
        return value is not None
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and bool(tensor.numpy().all())


def loops_in(graph: ir.Graph) -> list[ir.Node]:
    return [n for n in graph.all_nodes() if n.op_type != "If" and traversal.subgraphs(n)]


class _OpenLoop:
    """A loop that is being unrolled."""

    def __init__(self, node: ir.Node, body: ir.Graph) -> None:
        self.node, self.body = node, body
        self.size = len(traversal.needed_nodes(body, body.outputs))
        self.trips_done = 0
        self.trips_left = 1  # that are certain, with the current one
        self.changing: list[ir.Value] = []  # the body's inputs that may change a count of trips
        self.began_at = 0  # the nodes that had been unrolled before the current trip
        self.trip_cost = 0  # of the latest whole trip, with its inner loops
        self.never_shrank = True

    @functools.cached_property
    def steady_nodes(self) -> set[ir.Node]:
        """The inner loops and branches that take the same course in every trip."""
        return set(_steady(self.body, set(self.changing)))

    @functools.cached_property
    def has_conditional_loops(self) -> bool:
        branching = (node for node in self.body.all_nodes() if node.op_type == "If")
        return any(loops_in(body) for node in branching for body in traversal.subgraphs(node))


class Unrolling:
    """Counts the nodes of the trips so far, and of those that are still to come."""

    def __init__(self, limit: int) -> None:
        self._limit, self._nodes = limit, 0
        self._open: list[_OpenLoop] = []  # the outermost first

    @contextlib.contextmanager
    def loop(self, node: ir.Node, body: ir.Graph) -> Iterator[None]:
        self._open.append(_OpenLoop(node, body))
        try:
            yield
        finally:
            self._open.pop()

    def begin_trip(self, trips: int, inputs: Sequence[object]) -> None:
        """Count a trip of the innermost loop, which is sure to take at least `trips` in all."""
        loop = self._open[-1]
        loop.trips_left = max(1, trips - loop.trips_done)
        if loop.trips_done:
            cost = self._nodes - loop.began_at
            loop.never_shrank &= cost >= loop.trip_cost
            loop.trip_cost = cost
        else:
            pairs = zip(loop.body.inputs, inputs, strict=False)
            loop.changing = [declared for declared, item in pairs if _may_count(declared, item)]
        self._refuse_if_too_long(loop)
        loop.began_at = self._nodes
        loop.trips_done += 1
        self._nodes += loop.size

    def _refuse_if_too_long(self, loop: _OpenLoop) -> None:
        counts = [loop.trips_done + loop.trips_left]
        each_trip = loop.size
        # Where the inner counts cannot be foreseen, trips that have not got cheaper will not.
        has_trend = loop.trips_done >= _TRIPS_FOR_A_TREND and loop.never_shrank
        if has_trend and not loop.has_conditional_loops:
            each_trip = loop.trip_cost
        to_come, whole_loop = each_trip * loop.trips_left, loop.size * counts[0]
        for outer in reversed(self._open[:-1]):
            if loop.node not in outer.steady_nodes:
                break
            to_come += whole_loop * (outer.trips_left - 1)
            whole_loop *= outer.trips_left
            counts.insert(0, outer.trips_done + outer.trips_left - 1)
        if self._nodes + to_come > self._limit:
            raise too_long(" x ".join(f"{count:,}" for count in counts), self._limit)


def _may_count(declared: ir.Value, item: object) -> bool:
    """A count is known when compiling, so it follows only from constants and shapes."""
    has_fixed_shape = declared.shape is not None and declared.shape.is_static()
    return not (has_fixed_shape and isinstance(item, ir.Value) and constant(item) is None)


def _steady(graph: ir.Graph, changing: set[ir.Value]) -> Iterator[ir.Node]:
    for node in graph:
        bodies = traversal.subgraphs(node)
        is_changing = not changing.isdisjoint(traversal.reads(node))
        if bodies and changing.isdisjoint(_deciding(node)):
            yield node
            for body in bodies:
                # Whatever the node is given or reads may reach its carried values.
                yield from _steady(body, changing | set(body.inputs) if is_changing else changing)
        if is_changing:
            changing.update(node.outputs)


def _deciding(node: ir.Node) -> Iterable[ir.Value | None]:
    """The values that decide how often a node's subgraphs are lowered."""
    if node.op_type == "Scan":
        return node.inputs[-(node.attributes.get_int("num_scan_inputs") or 0) :]
    if node.op_type != "Loop":
        return node.inputs
    return node.inputs[:2] if keeps_going(traversal.subgraphs(node)[0]) else traversal.reads(node)
