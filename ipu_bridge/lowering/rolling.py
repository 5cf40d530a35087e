"""Lower a loop's body once, as the body of a Loop on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32
from ipu_bridge.dialect import marks, traversal
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.dialect.values import (
    dims,
    dtype,
    is_constant,
    new_value,
    operands,
    same_constant,
    scalar,
)
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.growing import GrowingSequence
from ipu_bridge.lowering.registry import Context, Item
from ipu_bridge.lowering.trips import Trips

# Lowers one trip. It takes the trip's number, its condition and the state, and gives the next
# condition, the next state and the rows to stack.
Trip = Callable[[ir.Value, ir.Value, list[Item]], list[Item]]


def roll(
    g: Context,
    trip: Trip,
    limit: int | None,
    condition: ir.Value,
    initial: Sequence[Item],
    *,
    unchanged: Sequence[bool],
    most_unrolled: int,
) -> list[Item] | None:
    """The final state and the stacks, or None if the loop should be unrolled instead.

    `unchanged` says which of the carried values the body only hands on. The loop could be unrolled
    for `most_unrolled` trips.
    """
    rolled = _RolledLoop(g, condition, initial, unchanged)
    try:
        with g.attempt(rolled.body, rolled.trips):
            rolled.lower(trip)
        return rolled.finish(limit, most_unrolled)
    except Refusal:  # unrolling meets the same problem, or has a way around it
        return None
    finally:
        for node in rolled.body:
            _disconnect(node)


def is_flag(value: ir.Value) -> bool:
    """Exporters write the flag of a `break` now as a scalar, now as a vector of one element."""
    return dtype(value) == BOOL and dims(value) in ((), (1,))


def _disconnect(node: ir.Node) -> None:
    """A node that is thrown away must not count as a reader of outer values."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def _like(value: ir.Value) -> ir.Value:
    return new_value(dtype(value), dims(value))


class _RolledLoop:
    """Owns a draft of the body, which still reads outer values directly.

    Carried values and rows are kept by the index of the source node's result that they become.
    What a trip adds to a sequence is a row. If the body also reads the sequence's last element,
    that is carried under the index `-1 - index`.
    """

    def __init__(
        self, g: Context, condition: ir.Value, initial: Sequence[Item], unchanged: Sequence[bool]
    ) -> None:
        self._g, self._condition, self._initial = g, g.reshape(condition, []), list(initial)
        self._changing = [index for index, is_same in enumerate(unchanged) if not is_same]
        self.body = ir.Graph([new_value(I32, ()), new_value(BOOL, ())], [], nodes=[])
        self.trips = Trips(self.body)
        self._number, self._going = self.body.inputs
        self._before: dict[int, ir.Value] = {}
        self._after: dict[int, ir.Value] = {}
        self._first: dict[int, ir.Value] = {}

    def lower(self, trip: Trip) -> None:
        g, state = self._g, list(self._initial)
        for index in self._changing:
            if isinstance(item := state[index], list):
                latest = functools.partial(self._latest, index, item)
                state[index] = GrowingSequence(len(item), self._number, latest)
            else:
                state[index] = self._carry(index, _tensor(item))
        condition, *results = trip(self._number, self._going, state)
        for index in self._changing:
            if isinstance(sequence := state[index], GrowingSequence):
                results[index] = _added(sequence, results[index])
        self._goes_on = g.reshape(_tensor(condition), [])
        self._count = len(results)
        stacked = filter(g.wants, range(len(state), len(results)))
        self._after = {index: _tensor(results[index]) for index in (*self._changing, *stacked)}
        for index, before in self._before.items():
            if index < 0:
                self._after[index] = self._after[-1 - index]
            elif is_flag(before) and is_flag(self._after[index]) and not g.wants(index):
                self._after[index] = g.reshape(self._after[index], dims(before))

    def _carry(self, index: int, first: ir.Value) -> ir.Value:
        if index not in self._before:
            self._first[index], self._before[index] = first, _like(first)
            self.trips.may_count(self._before[index], first)
        return self._before[index]

    def _latest(self, index: int, initial: list[ir.Value]) -> ir.Value:
        return self._carry(-1 - index, _tensor(initial[-1] if initial else None))

    def finish(self, limit: int | None, most_unrolled: int) -> list[Item] | None:
        g, is_entered = self._g, bool(scalar(self._condition))
        self._settle_types(is_entered)
        updates = {value: self._after[index] for index, value in self._before.items()}
        trips = self.trips.bound(self._goes_on, updates, limit)
        self.trips.check_assumptions(trips)
        stops, *last = self.trips.last_values([self._goes_on, *self._after.values()], trips)
        starts = [*self._initial, *[None] * (self._count - len(self._initial))]
        results = [None if index in self._after else item for index, item in enumerate(starts)]
        wanted = [index for index in self._after if index >= 0 and g.wants(index)]
        if is_entered and stops is not None:
            self._goes_on = self._going
            for index, data in zip(self._after, last, strict=True):
                if data is not None and index in self._before and index in wanted:
                    results[index] = g.const(data.copy())
                    wanted.remove(index)
            # Unrolling folds what needs no input, and a shape may be computed from that.
            folds = not all(self._needs_inputs(index) for index in wanted)
            if trips <= most_unrolled and (folds or g.unrolls(trips)):
                return None
        elif not self._before.keys() >= set(wanted):
            raise Refusal("the length of its stacked results depends on the data")
        if wanted:
            kept, nodes = self._needed([self._goes_on], wanted)
            outputs = self._emit(trips, kept, self._hoist(nodes) if is_entered else nodes)
            for index, value in zip(kept, outputs, strict=True):
                if index >= 0:
                    results[index] = _extended(g, starts[index], value)
        return results

    def _settle_types(self, is_entered: bool) -> None:
        """Exporters start a value that only the body defines with a placeholder of any type."""
        for index, before in self._before.items():
            after = self._after[index]
            if (dtype(before), dims(before)) == (dtype(after), dims(after)):
                continue
            if (
                index < 0
                or _is_read(self._g.node, index)
                or not is_entered
                or before in self._after.values()
            ):
                raise Refusal("a carried value changes its shape")
            self._first[index] = self._g.full(dims(after), 0, dtype(after))
            self._before[index] = _like(after)

    def _needed(
        self, values: Sequence[ir.Value], wanted: Sequence[int]
    ) -> tuple[list[int], list[ir.Node]]:
        """The results and the nodes that these values and results need, over any trips."""
        kept = set(wanted)
        while True:
            outputs = [*values, *(self._after[index] for index in kept)]
            nodes = traversal.needed_nodes(self.body, outputs)
            read = {*outputs, *(value for node in nodes for value in operands(node))}
            more = {index for index, value in self._before.items() if value in read} - kept
            if not more:
                return sorted(kept, key=lambda index: (index not in self._before, index)), nodes
            kept |= more

    def _needs_inputs(self, index: int) -> bool:
        kept, nodes = self._needed([], [index])
        read = [value for node in nodes for value in operands(node)]
        read += [self._after[i] for i in kept]
        read += [self._first[i] for i in kept if i in self._before]
        own = {*self.body.inputs, *self._before.values(), *(y for n in nodes for y in n.outputs)}
        return any(value not in own and not is_constant(value) for value in read)

    def _hoist(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        """Move what is the same in every trip before the loop, and return the other nodes."""
        changing, remaining = {*self.body.inputs, *self._before.values()}, []
        for node in nodes:
            is_random = not OPERATORS[node.op_type].pure and node.op_type != "Loop"
            if is_random or not changing.isdisjoint(node.inputs):
                changing.update(node.outputs)
                remaining.append(node)
            else:
                self.body.remove(node)
                self._g.graph.append(node)
        return remaining

    def _emit(self, trips: int, kept: list[int], nodes: list[ir.Node]) -> Sequence[ir.Value]:
        """Add the Loop, with a body that shares no value with any other graph."""
        carried = [index for index in kept if index in self._before]
        given = [self._number, self._going, *(self._before[index] for index in carried)]
        inner = {value: _like(value) for value in given}
        body = ir.Graph(list(inner.values()), [], nodes=[], name="body")
        captured: list[ir.Value] = []

        def inside(value: ir.Value) -> ir.Value:
            if value not in inner:
                if is_constant(value):
                    inner[value] = same_constant(value, value.name)
                    marks.copy_marks(value, inner[value])
                else:
                    inner[value] = _like(value)
                    captured.append(value)
                    body.inputs.append(inner[value])
            return inner[value]

        self.body.remove(nodes)
        for node in nodes:
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, value and inside(value))
            inner.update((value, value) for value in node.outputs)
            body.append(node)
        g, copier = self._g, Builder(body, self._g.origins)
        for value in (self._goes_on, *(self._after[index] for index in kept)):
            kind = (dtype(value), dims(value))
            body.outputs.extend(copier.emit("Identity", [inside(value)], {}, [kind]))
        first = [self._first[index] for index in carried]
        count = g.const(trips, I32)
        return g.multi(
            "Loop", count, self._condition, *first, *captured, body=body, captured=len(captured)
        )


def _is_read(source: ir.Node, index: int) -> bool:
    return source.op_type != "Loop" or bool(traversal.subgraphs(source)[0].inputs[2 + index].uses())


def _added(before: GrowingSequence, after: Item) -> ir.Value:
    if isinstance(after, GrowingSequence) and after.is_version_of(before) and len(after.added) == 1:
        return after.added[0]
    raise Refusal("its trips do not each add one element to a sequence")


def _extended(g: Context, initial: Item, result: ir.Value) -> Item:
    """A sequence gets the rows of its stack. Any other result is complete."""
    if not isinstance(initial, list):
        return result
    count, *shape = dims(result)
    return [*initial, *(g.reshape(row, shape) for row in g.split(result, [1] * count, 0))]


def _tensor(item: Item) -> ir.Value:
    if not isinstance(item, ir.Value) or 0 in dims(item):
        raise Refusal("it carries an absent optional or an empty tensor")
    return item
