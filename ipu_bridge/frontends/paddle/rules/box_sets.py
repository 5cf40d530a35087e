"""What rules share whose number of boxes depends on the data. A box is x1, y1, x2, y2."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32, I32, I64, Array, DType
from ipu_bridge.dialect.values import dtype
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.rules.control_flow import subgraph


def distrust_declared_rows(g: Emitter) -> None:
    """Older releases of Paddle declare a number of rows for a result that has none fixed."""
    declared = g.declared()
    if declared and declared.shape and declared.shape[0] >= 0:
        g.trusts_sizes = False


def joined(
    g: Emitter,
    count: ir.Value,
    empty: Sequence[Array],
    rows_of: Callable[[ir.Value], Sequence[ir.Value]],
) -> list[ir.Value]:
    """The tensors that `rows_of` gives for 0 to count - 1, each joined along its first axis."""
    step, going = _port(I64, []), _port(BOOL, [])
    so_far = [_port(part.dtype, [None, *part.shape[1:]]) for part in empty]

    def body() -> list[ir.Value]:
        pairs = zip(so_far, rows_of(step), strict=True)
        return [going, *(g.op("Concat", *pair, axis=0) for pair in pairs)]

    graph = subgraph(g, body, [step, going, *so_far])
    results = g.multi("Loop", len(empty), g.scalar(count, I64), np.True_, *empty, body=graph)
    for result, part in zip(results, so_far, strict=True):
        result.type = part.type
    return results


def _port(element: DType, shape: list[int | None]) -> ir.Value:
    return ir.Value(type=ir.TensorType(ir.DataType.from_numpy(element)), shape=ir.Shape(shape))


def row_count(g: Emitter, x: ir.Value) -> ir.Value:
    """In the form of Paddle's counts of boxes."""
    return g.cast(g.size(x, 0), I32)


def places(g: Emitter, mask: ir.Value) -> ir.Value:
    """The indices at which a vector is true."""
    return g.op("Squeeze", g.op("NonZero", mask), [0])


def best(g: Emitter, scores: ir.Value, limit: int) -> list[ir.Value]:
    """A vector's highest scores and their indices; all if `limit` is negative. Ties keep order."""
    count = g.size(scores, 0)
    return g.multi("TopK", 2, scores, count if limit < 0 else g.op("Min", count, limit))


def ascending(g: Emitter, keys: ir.Value) -> ir.Value:
    """The indices that sort a vector. Ties keep their order."""
    return g.multi("TopK", 2, keys, g.size(keys, 0), largest=0)[1]


def owners(g: Emitter, boxes: ir.Value, counts: ir.Value) -> ir.Value:
    """The image that each box lies in, from the number of boxes in each image."""
    ends = g.op("CumSum", g.vector(counts), np.int64(0))
    passed = g.op("GreaterOrEqual", g.unsqueeze(g.range(g.size(boxes, 0)), [1]), ends)
    return g.op("ReduceSum", g.cast(passed, I64), [1], keepdims=0)


def corners(g: Emitter, boxes: ir.Value) -> list[ir.Value]:
    return g.multi("Split", 2, boxes, [2, 2], axis=-1)


def areas(g: Emitter, boxes: ir.Value, last_pixel: int) -> ir.Value:
    """An inverted box has none. `last_pixel` is 1 if a box includes its far edges."""
    x1, y1, x2, y2 = _edges(g, boxes)
    width, height = g.op("Sub", x2, x1), g.op("Sub", y2, y1)
    return g.op("Squeeze", _area(g, width, height, last_pixel), [-1])


def _edges(g: Emitter, boxes: ir.Value) -> list[ir.Value]:
    return g.multi("Split", 4, boxes, [1, 1, 1, 1], axis=-1)


def _area(g: Emitter, width: ir.Value, height: ir.Value, last_pixel: int) -> ir.Value:
    is_inverted = g.op("Less", g.op("Min", width, height), 0)
    if last_pixel:
        width, height = g.op("Add", width, 1), g.op("Add", height, 1)
    return g.op("Where", is_inverted, 0, g.op("Mul", width, height))


def overlaps(g: Emitter, rows: ir.Value, columns: ir.Value, last_pixel: int) -> ir.Value:
    """Intersection over union, as a matrix. As in Paddle, it is NaN where two lines touch."""
    one = _edges(g, rows)
    other = g.multi("Split", 4, g.transpose(columns, [1, 0]), [1, 1, 1, 1], axis=0)
    sides, gaps = [], []
    for low, high in ((0, 2), (1, 3)):
        far, near = g.op("Min", one[high], other[high]), g.op("Max", one[low], other[low])
        sides.append(g.op("Add", g.op("Sub", far, near), last_pixel))
        gaps += [g.op("Sub", one[low], other[high]), g.op("Sub", other[low], one[high])]
    shared = g.op("Mul", *sides)
    own = [
        _area(g, g.op("Sub", x2, x1), g.op("Sub", y2, y1), last_pixel)
        for x1, y1, x2, y2 in (one, other)
    ]
    ratio = g.op("Div", shared, g.op("Sub", g.op("Add", *own), shared))
    return g.op("Where", g.op("Greater", g.op("Max", *gaps), 0), 0, ratio)


def survivors_in_order(g: Emitter, boxes: ir.Value, threshold: float, limit: int) -> ir.Value:
    """The indices of the boxes that no earlier survivor overlaps, by ONNX's own operator."""
    # ONNX would turn an inverted box around; in Paddle it overlaps nothing.
    low, high = corners(g, g.cast(boxes, F32))
    upright = g.unsqueeze(g.op("Concat", low, g.op("Max", low, high), axis=1), [0])
    count = g.size(boxes, 0)
    priority = g.unsqueeze(g.op("Neg", g.cast(g.range(count), F32)), [0, 1])
    most, overlap = count if limit < 0 else [limit], np.array([min(threshold, 1)], F32)
    chosen = g.op("NonMaxSuppression", upright, priority, most, overlap)
    return g.op("Gather", chosen, np.int64(2), axis=1)


def survivors(
    g: Emitter,
    boxes: ir.Value,
    scores: ir.Value,
    *,
    threshold: float,
    eta: float,
    last_pixel: int,
    limit: int,
) -> ir.Value:
    """Greedy suppression within each class: the survivors' flat indices, the highest score first.

    `boxes` is [classes, candidates, 4], and a score of -inf marks no candidate. ONNX's operator
    has no `eta` or `last_pixel`, and keeps boxes without area that Paddle drops. Each step here
    takes the best box of any class, so the loop can end after `limit` steps.
    """
    element, width = dtype(scores), g.size(scores, 1)
    adapts = eta < 1 and threshold > 0.5
    initial = [np.empty(0, I64), scores]
    state = [_port(I64, [None]), _port(element, [None, None])]
    if adapts:  # each class's threshold, and each box's largest overlap with a survivor
        initial.append(g.op("Expand", np.array(threshold, element), g.size(scores, 0)))
        initial.append(g.op("Expand", np.array(0, element), g.op("Shape", scores)))
        state += [_port(element, [None]), _port(element, [None, None])]

    def any_left(left: ir.Value) -> ir.Value:
        return g.op("Greater", g.op("ReduceMax", left, keepdims=0), -np.inf)

    def step() -> list[ir.Value]:
        chosen, left = state[:2]
        winner = g.op("ArgMax", g.reshape(left, [-1]))
        label, place = g.op("Div", winner, width), g.op("Mod", winner, width)

        def with_row(table: ir.Value, row: ir.Value) -> ir.Value:
            return g.op("ScatterND", table, g.unsqueeze(label, [1]), row)

        rivals = g.op("GatherND", boxes, label)
        overlap = overlaps(g, g.op("Gather", rivals, place), rivals, last_pixel)
        allowed, adapted = g.const(threshold, element), []
        if adapts:
            before = g.op("Gather", state[2], label)
            allowed = g.op("Where", g.op("Greater", before, 0.5), g.op("Mul", before, eta), before)
            largest = g.op("Gather", state[3], label)
            overlap = g.op("Where", g.op("LessOrEqual", overlap, largest), largest, overlap)
            adapted = [with_row(state[2], allowed), with_row(state[3], overlap)]
        row = g.op(
            "Where", g.op("LessOrEqual", overlap, allowed), g.op("Gather", left, label), -np.inf
        )
        taken = np.full((1, 1), -np.inf, element)
        left = with_row(left, g.op("ScatterElements", row, g.unsqueeze(place, [0]), taken, axis=1))
        return [any_left(left), g.op("Concat", chosen, winner, axis=0), left, *adapted]

    body = subgraph(g, step, [_port(I64, []), _port(BOOL, []), *state])
    steps = None if limit < 0 else np.int64(limit)
    chosen = g.multi("Loop", len(state), steps, any_left(scores), *initial, body=body)[0]
    chosen.dtype = ir.DataType.INT64
    return chosen
