"""Branches and loops.

A branch that depends on the data is computed both ways and chosen with Where. A long loop, or one
that only a counter in its condition bounds, becomes PopART's Loop. Other loops are unrolled, and so
are all in training, because Loop has no gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32, I64
from ipu_bridge.dialect import traversal
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import INDICES, OPERATORS
from ipu_bridge.dialect.values import constant, dims, dtype, scalar
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering import schemas
from ipu_bridge.lowering.registry import MAX_NODES, Context, Item, NeedsConstant, rule
from ipu_bridge.lowering.rolling import is_flag, roll
from ipu_bridge.lowering.rules.layout import stack, unstack
from ipu_bridge.lowering.unrolling import copied_from, keeps_going, loops_in, too_long

_MOST_TRIPS_COUNTED = 2_000


def tensors(items: Sequence[Item]) -> list[ir.Value]:
    found = [item for item in items if isinstance(item, ir.Value)]
    if len(found) < len(items):
        raise Unsupported(
            "its body gives a sequence or an absent optional where a tensor is needed"
        )
    return found


def _most_trips(body: ir.Graph) -> int:
    return MAX_NODES // max(1, len(traversal.needed_nodes(body, body.outputs)))


def need_unrollable(body: ir.Graph, trips: int) -> None:
    if trips > _most_trips(body):
        raise too_long(f"{trips:,}", MAX_NODES)


def _select(g: Context, condition: ir.Value, a: Item, b: Item) -> Item:
    """`a` if the run-time condition holds, else `b`."""
    if a is b:
        return a
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return tensors([_select(g, condition, *pair) for pair in zip(a, b, strict=True)])
    if isinstance(a, ir.Value) and isinstance(b, ir.Value):
        are_flags_of_a_loop = g.trips is not None and is_flag(a) and is_flag(b)
        if dims(a) == dims(b) or are_flags_of_a_loop:
            return g.where(condition, a, b)
    choice = f"{_described(a)} and {_described(b)}"
    raise NeedsConstant(condition, f"condition, which chooses between {choice},")


def _described(item: Item) -> str:
    if isinstance(item, list):
        return f"a sequence of length {len(item)}"
    return "no value" if item is None else f"the shape {dims(item)}"


def _call_if(g: Context, taken: ir.Value, body: ir.Graph, inputs: Sequence[Item]) -> list[Item]:
    """Lower a body that the source runs only if `taken`. Otherwise it must not stop the run."""
    if constant(taken) is not None:
        return g.call(body, inputs)
    last = g.graph[-1] if len(g.graph) else None
    results, guard = g.call(body, inputs), Builder(g.graph)
    for node in list(itertools.takewhile(lambda node: node is not last, reversed(g.graph))):
        if node.op_type == "Loop":
            guard.move_before(node)
            node.replace_input_with(1, guard.op("And", taken, node.inputs[1]))
        for index, value in enumerate(node.inputs):
            if value is None or constant(value) is not None or dtype(value).kind == "f":
                continue
            is_divisor = index == 1 and node.op_type in ("Div", "Mod")
            if is_divisor or OPERATORS[node.op_type].role(index) == INDICES:
                guard.move_before(node)
                node.replace_input_with(index, guard.where(taken, value, int(is_divisor)))
    return results


@rule("If")
def if_(
    g: Context, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> tuple[Item, ...]:
    condition = g.reshape(condition, [])
    known = constant(condition)
    if (
        known is None
        and g.trips
        and any(isinstance(y.type, ir.SequenceType) for y in then_branch.outputs)
    ):
        known = g.trips.same_in_all(np.asarray, condition)  # Where cannot choose between lengths
    if known is not None:
        return tuple(g.call(then_branch if known else else_branch, []))
    if_true = _call_if(g, condition, then_branch, [])
    if_false = _call_if(g, g.op("Not", condition), else_branch, [])
    pairs = enumerate(zip(if_true, if_false, strict=True))
    return tuple(_select(g, condition, *pair) if g.wants(i) else None for i, pair in pairs)


@rule("Loop")
def loop(
    g: Context,
    count: ir.Value | None = None,
    condition: ir.Value | None = None,
    *initial: Item,
    body: ir.Graph,
) -> tuple[Item, ...]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    limit = None if count is None else int(g.number(count, "trip count"))
    condition = condition or g.const(True, BOOL)
    never_runs = (limit is not None and limit < 1) or scalar(condition) == 0
    if not never_runs and _may_roll(g, body, limit):
        shape = dims(condition)

        def trip(number: ir.Value, going: ir.Value, state: list[Item]) -> list[Item]:
            return g.call(body, [_as_declared(g, body, number), g.reshape(going, shape), *state])

        pairs = zip(body.inputs[2:], body.outputs[1:], strict=False)
        same = [before is copied_from(after) for before, after in pairs]
        most = _most_trips(body)
        if results := roll(g, trip, limit, condition, initial, unchanged=same, most_unrolled=most):
            return tuple(results)
    return _unrolled(g, body, limit, condition, initial)


def _may_roll(g: Context, body: ir.Graph, trips: int | None) -> bool:
    if g.training is not None:
        return False
    return trips is None or trips > _most_trips(body) or not g.unrolls(trips)


def _unrolled(
    g: Context, body: ir.Graph, limit: int | None, condition: ir.Value, initial: Sequence[Item]
) -> tuple[Item, ...]:
    most, carried = _most_trips(body), len(initial)
    endless = limit is None or limit > most
    scanned = range(carried, len(body.outputs) - 1)
    running = g.reshape(condition, [])  # whether every condition so far has held
    state, results, rows = list(initial), list(initial), []
    sure_trips = _sure_trips(g, body, limit, condition, state)
    with g.unrolling.loop(g.node, body):
        for trip in itertools.count() if limit is None else range(limit):
            if (known := constant(condition)) is not None and not known.item():
                break
            masked = constant(running) is None
            if masked and (endless or any(map(g.wants, scanned))):
                raise NeedsConstant(running, "condition, which decides the number of trips,")
            if trip == most or (trip == 1 and endless and not _can_stop(body)):
                raise too_long("unbounded" if limit is None else f"{limit:,}", MAX_NODES)
            if limit is not None and (masked or (trip == 1 and not _can_stop(body))):
                sure_trips = limit
            inputs = [_trip_number(g, body, trip), condition, *state]
            g.unrolling.begin_trip(sure_trips, inputs)
            outputs = _call_if(g, running, body, inputs)
            (condition,), state = tensors(outputs[:1]), outputs[1 : 1 + carried]
            rows.append(tensors(outputs[1 + carried :]))
            if masked:
                results = [_select(g, running, *pair) for pair in zip(state, results, strict=True)]
                # A finished loop keeps its state. Counters go on, so that they stay constants.
                state = [s if _is_constant(s) else r for s, r in zip(state, results, strict=True)]
                running = g.op("And", running, g.reshape(condition, []))
            else:
                results, running = state, g.reshape(condition, [])
    stacks = [
        _stacked(g, [row[i - carried] for row in rows], body.outputs[1 + i], 0)
        if g.wants(i)
        else None
        for i in scanned
    ]
    return (*results, *stacks)


def _sure_trips(
    g: Context, body: ir.Graph, limit: int | None, condition: ir.Value, state: Sequence[Item]
) -> int:
    """How many trips a Loop takes at least, if it takes one.

    A loop around others is worth counting first, by folding only what its condition needs.
    """
    if keeps_going(body):
        return limit if limit is not None and limit <= _most_trips(body) else 1
    if not loops_in(body):
        return 1
    inputs, positions, outputs = [condition, *state], [0], [body.outputs[0]]
    for _ in inputs:  # each round finds the carried values that the last ones need
        nodes = traversal.needed_nodes(body, outputs)
        read = {*outputs, *(value for node in nodes for value in traversal.reads(node))}
        positions = [i for i, value in enumerate(body.inputs[1:]) if i == 0 or value in read]
        outputs = [body.outputs[i] for i in positions]
    if any(map(traversal.subgraphs, nodes)):
        return 1
    counter = cast(ir.Graph, ir.GraphView(body.inputs, outputs, nodes=nodes))
    most = _MOST_TRIPS_COUNTED if limit is None else min(limit, _MOST_TRIPS_COUNTED)
    for trip in range(most):
        known = all(_is_constant(inputs[i]) for i in positions)
        if not (known and g.number(tensors(inputs[:1])[0], "condition")):
            return trip
        results = g.call(counter, [_trip_number(g, body, trip), *inputs])
        for position, result in zip(positions, results, strict=True):
            inputs[position] = result
    return most


def _is_constant(item: Item) -> bool:
    return isinstance(item, ir.Value) and constant(item) is not None


def _trip_number(g: Context, body: ir.Graph, trip: int) -> ir.Value:
    return _as_declared(g, body, g.const(trip, I64))


def _as_declared(g: Context, body: ir.Graph, number: ir.Value) -> ir.Value:
    """A trip's number is an int64 scalar, unless the body declares a vector or, as ours, int32."""
    declared = body.inputs[0]
    number = g.cast(number, I32 if declared.dtype == ir.DataType.INT32 else I64)
    is_vector = declared.shape is not None and len(declared.shape) == 1
    return g.reshape(number, [1]) if is_vector else number


def _can_stop(body: ir.Graph) -> bool:
    """Whether a loop's condition depends on anything that changes from trip to trip."""
    nodes = traversal.needed_nodes(body, body.outputs[:1])
    read = {body.outputs[0], *(value for node in nodes for value in traversal.reads(node))}
    return not read.isdisjoint([body.inputs[0], *body.inputs[2:]])


def _stacked(g: Context, steps: Sequence[ir.Value], declared: ir.Value, axis: int) -> ir.Value:
    if steps:
        return stack(g, steps, axis)
    kind = schemas.static_type(declared)
    if kind is None:
        raise Unsupported(
            f"its body never runs, and does not declare the shape of {declared.name!r}"
        )
    element, shape = kind
    return g.move_axis(g.full([0, *shape], 0, element), 0, axis)


@rule("Scan", since=9)
def scan(
    g: Context,
    *inputs: ir.Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[ir.Value, ...]:
    carried = len(inputs) - num_scan_inputs
    state, declared = list(inputs[:carried]), body.outputs[carried:]
    scanned = list(zip(inputs[carried:], scan_input_axes or [0] * num_scan_inputs, strict=True))
    lengths = sorted({dims(x)[axis] for x, axis in scanned})
    if len(lengths) > 1:
        raise Refusal(f"it scans axes of different sizes, {lengths}")
    axes = scan_output_axes or [0] * len(declared)
    # Opset 8 calls this rule for each row, and the node's results are then not these.
    if g.opset > 8 and lengths[0] and _may_roll(g, body, lengths[0]):
        results = _rolled_scan(g, body, state, scanned, scan_input_directions)
        if results is not None:
            flags = scan_output_directions or [0] * len(declared)
            for index, (axis, backwards) in enumerate(zip(axes, flags, strict=True), carried):
                if isinstance(y := results[index], ir.Value):
                    y = g.slice(y, {0: slice(None, None, -1 if backwards else 1)})
                    results[index] = g.move_axis(y, 0, axis)
            return cast(tuple[ir.Value, ...], tuple(results))
    need_unrollable(body, lengths[0])
    columns = _directed([unstack(g, x, axis) for x, axis in scanned], scan_input_directions)
    rows = []
    with g.unrolling.loop(g.node, body):
        for elements in zip(*columns, strict=True):
            g.unrolling.begin_trip(lengths[0], [*state, *elements])
            outputs = tensors(g.call(body, [*state, *elements]))
            state = outputs[:carried]
            rows.append(outputs[carried:])
    columns = _directed(
        [[row[i] for row in rows] for i in range(len(declared))], scan_output_directions
    )
    stacks = zip(columns, declared, axes, strict=True)
    return (*state, *(_stacked(g, *each) for each in stacks))


def _rolled_scan(
    g: Context,
    body: ir.Graph,
    initial: Sequence[ir.Value],
    scanned: Sequence[tuple[ir.Value, int]],
    directions: Sequence[int] | None,
) -> list[Item] | None:
    length = dims(scanned[0][0])[scanned[0][1]]

    def trip(number: ir.Value, going: ir.Value, state: list[Item]) -> list[Item]:
        elements = [
            g.gather(x, g.sub(length - 1, number) if backwards else number, axis)
            for (x, axis), backwards in zip(scanned, directions or [0] * len(scanned), strict=True)
        ]
        return [going, *g.call(body, [*state, *elements])]

    same = [body.inputs[i] is copied_from(body.outputs[i]) for i in range(len(initial))]
    yes, most = g.const(True, BOOL), _most_trips(body)
    return roll(g, trip, length, yes, initial, unchanged=same, most_unrolled=most)


def _directed(columns: list[list[ir.Value]], flags: Sequence[int] | None) -> list[list[ir.Value]]:
    pairs = zip(columns, flags or [0] * len(columns), strict=True)
    return [column[::-1] if backwards else column for column, backwards in pairs]


@rule("Scan", since=8)
def scan_with_batch(
    g: Context,
    lengths: ir.Value | None,
    *inputs: ir.Value,
    body: ir.Graph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> tuple[ir.Value, ...]:
    """Opset 8 scans each row of a batch by itself, and fills short rows' results with zeros."""
    carried, (batch, steps) = len(inputs) - num_scan_inputs, dims(inputs[-1])[:2]
    counts = g.ints(lengths or [steps] * batch, "sequence_lens")
    if not all(0 <= count <= steps for count in counts):
        raise Refusal(f"its sequence_lens {counts} do not fit {steps} steps")
    need_unrollable(body, sum(counts))
    rows = []
    for count, *row in zip(counts, *(unstack(g, x, 0) for x in inputs), strict=True):
        row[carried:] = [g.slice(x, {0: slice(count)}) for x in row[carried:]]
        results = scan(
            g, *row, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        filled = [
            g.concat([y, g.full([steps - count, *dims(y)[1:]], 0, dtype(y))], 0)
            for y in results[carried:]
        ]
        rows.append([*results[:carried], *filled])
    return tuple(stack(g, column, 0) for column in zip(*rows, strict=True))
