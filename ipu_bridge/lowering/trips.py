"""What a loop's counters decide: how many trips it can take, and sizes that all trips share.

The few small values that follow from the counters alone are computed for all trips at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, Array
from ipu_bridge.dialect.operators import ELEMENTWISE, OPERATORS
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, operands, rank, scalar
from ipu_bridge.errors import Refusal

MAX_TRIPS = 2**20
_MOST_ELEMENTS = 8  # of a value that is followed

Tables = dict[ir.Value, Array]  # a row of elements for each trip
Facts = Mapping[ir.Value, bool]


class Trips:
    """The counters of a body that is being lowered, and what its rules assumed about them."""

    def __init__(self, body: ir.Graph) -> None:
        self._body = body
        number, going = body.inputs[:2]
        # Each counter's first value and step. A step is guessed from one trip, then checked on all.
        self._counters: dict[ir.Value, tuple[float, float]] = {number: (0, 1), going: (1, 0)}
        self._assumptions: list[tuple[Callable[..., Array], Sequence[ir.Value]]] = []

    def may_count(self, carried: ir.Value, initial: ir.Value) -> None:
        if (first := scalar(initial)) is not None and math.isfinite(first):
            self._counters[carried] = (first, 0)

    def same_in_all(self, function: Callable[..., Array], *values: ir.Value) -> Array | None:
        """The first row of `function` of the values' tables, or None if counters do not decide it.

        `check_assumptions` later refuses the loop unless every trip gives that row.
        """
        rows = _apply(function, values, self._tables(1, {}))
        if rows is None:
            return None
        self._assumptions.append((function, values))
        return np.asarray(rows[0])

    def bound(
        self, condition: ir.Value, updates: Mapping[ir.Value, ir.Value], limit: int | None
    ) -> int:
        """The most trips that the loop can take. `updates` has each carried value's next one."""
        facts = _facts(condition)
        first_trip = self._tables(1, facts)
        for value in [value for value in updates if value in self._counters]:
            first, _ = self._counters.pop(value)
            if (second := _table(updates[value], first_trip)) is not None and second.size == 1:
                self._counters[value] = (first, second.item() - first)
        count = 64
        while True:
            count = min(count, MAX_TRIPS, limit or MAX_TRIPS)
            tables = self._tables(count, facts)
            stop = _first_stop(facts, tables)
            if wrong := self._miscounted(updates, tables, stop or count):
                del self._counters[wrong[0]]
            elif stop or count == limit:
                return stop or count
            elif count == MAX_TRIPS:
                raise Refusal(f"no counter ends it within {MAX_TRIPS:,} trips")
            else:
                count *= 16

    def check_assumptions(self, trips: int) -> None:
        tables = self._tables(trips, {})
        for function, values in self._assumptions:
            rows = _apply(function, values, tables)
            if rows is None or (rows != rows[0]).any():
                raise Refusal("a shape in its body changes from trip to trip")

    def last_values(self, values: Sequence[ir.Value], trips: int) -> list[Array | None]:
        """What each value is in the last of these trips, if the counters decide it."""
        tables = self._tables(trips, {})
        return [
            tables[value][-1].reshape(dims(value)) if value in tables else constant(value)
            for value in values
        ]

    def _miscounted(
        self, updates: Mapping[ir.Value, ir.Value], tables: Tables, trips: int
    ) -> list[ir.Value]:
        def holds(value: ir.Value) -> bool:
            following = _table(updates[value], tables)
            return following is not None and bool(
                (following[: trips - 1] == tables[value][1:trips]).all()
            )

        return [value for value in updates if value in self._counters and not holds(value)]

    def _tables(self, count: int, facts: Facts) -> Tables:
        numbers = np.arange(count).reshape(count, 1)
        with np.errstate(all="ignore"):
            tables = {
                value: (first + step * numbers).astype(dtype(value))
                for value, (first, step) in self._counters.items()
            }
            for node in self._body:
                y = node.outputs[0]
                if _size(y) <= _MOST_ELEMENTS and (rows := _rows(node, tables, facts)) is not None:
                    tables[y] = np.broadcast_to(rows.astype(dtype(y)), (count, _size(y)))
        return tables


def _size(value: ir.Value) -> int:
    return math.prod(dims(value))


def _table(value: ir.Value, tables: Tables) -> Array | None:
    """A constant has one row, which broadcasts."""
    if (data := constant(value)) is not None and data.size <= _MOST_ELEMENTS:
        return data.reshape(1, data.size)
    return tables.get(value)


def _apply(
    function: Callable[..., Array], values: Sequence[ir.Value], tables: Tables
) -> Array | None:
    given = [_table(value, tables) for value in values]
    return None if any(rows is None for rows in given) else function(*given)


def _rows(node: ir.Node, tables: Tables, facts: Facts) -> Array | None:
    inputs, y, compute = operands(node), node.outputs[0], OPERATORS[node.op_type].numpy
    if node.op_type in ("Reshape", "Identity"):
        return _table(inputs[0], tables)
    if node.op_type == "Concat" and rank(y) == 1:
        return _apply(_side_by_side, inputs, tables)
    if node.op_type not in ELEMENTWISE or node.op_type == "Clip" or compute is None:
        return None
    if any(_size(value) not in (1, _size(y)) for value in inputs):
        return None
    if node.op_type == "Where":
        root, is_same = _tested(inputs[0])
        if root in facts:
            return _table(inputs[1] if facts[root] == is_same else inputs[2], tables)
    try:
        return _apply(lambda *rows: np.asarray(compute(*rows, **attributes(node))), inputs, tables)
    except Refusal:  # a division by zero, perhaps in a trip that is never taken
        return None


def _side_by_side(*parts: Array) -> Array:
    count = max(map(len, parts))
    return np.hstack([np.broadcast_to(part, (count, part.shape[1])) for part in parts])


def _tested(value: ir.Value) -> tuple[ir.Value, bool]:
    """The value whose truth this one repeats, and whether it is the same or the opposite."""
    is_same = True
    while node := value.producer():
        x = operands(node)[0]
        copies = node.op_type in ("Reshape", "Identity", "Not")
        converts = node.op_type == "Cast" and BOOL in (dtype(x), dtype(value))
        if not (copies or converts or (node.op_type == "Add" and scalar(node.inputs[1]) == 0)):
            break
        value, is_same = x, is_same != (node.op_type == "Not")
    return value, is_same


def _facts(condition: ir.Value) -> dict[ir.Value, bool]:
    """The truth that values must have for the loop to go on."""
    facts: dict[ir.Value, bool] = {}
    pending = [(condition, True)]
    while pending:
        value, truth = pending.pop()
        value, is_same = _tested(value)
        if value in facts:
            continue
        facts[value] = truth = truth == is_same
        if (node := value.producer()) is None:
            continue
        if node.op_type == ("And" if truth else "Or"):
            pending += [(operand, truth) for operand in operands(node)]
        elif node.op_type == "Where":  # `break` sets a flag in a branch
            choice, a, b = operands(node)
            for taken, other, chosen in ((a, b, True), (b, a, False)):
                if (fixed := scalar(other)) is not None and bool(fixed) != truth:
                    pending += [(choice, chosen), (taken, truth)]
    return facts


def _first_stop(facts: Facts, tables: Tables) -> int | None:
    """The number of trips after which a fact first fails."""
    known = ((_table(value, tables), truth) for value, truth in facts.items())
    failures = [rows.astype(BOOL).ravel() != truth for rows, truth in known if rows is not None]
    return min((int(fails.argmax()) + 1 for fails in failures if fails.any()), default=None)
