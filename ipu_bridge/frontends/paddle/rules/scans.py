"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.frontends.paddle.emitter import Emitter, Number, paddle_dtype
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.arithmetic import as_result, log1p
from ipu_bridge.frontends.paddle.rules.layout import flip

_LONGEST_AXIS = 2**31  # assumed of a free axis; positions on the IPU are int32


@rule("cumsum")
def cumulative_sum(
    g: Emitter,
    x: ir.Value,
    axis: Number,
    *,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> ir.Value:
    x = as_result(g, g.reshape(x, [-1]) if flatten else x)
    along = g.scalar(0 if flatten else axis, I64)
    return g.op("CumSum", x, along, exclusive=int(exclusive), reverse=int(reverse))


def _line(g: Emitter, x: ir.Value, axis: int) -> ir.Value:
    """The positions along an axis, shaped to broadcast against `x`."""
    return g.unsqueeze(g.range(g.size(x, axis)), range(1, rank(x) - axis % rank(x)))


def _scan(
    g: Emitter,
    parts: Sequence[ir.Value],
    axis: int,
    combine: Callable[[Sequence[ir.Value], Sequence[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Opset 20 has only CumSum. Each step doubles the number of elements that a place covers."""
    size, line = g.size(parts[0], axis), _line(g, parts[0], axis)
    (longest,) = g.known(size) or [_LONGEST_AXIS]
    for step in range((longest - 1).bit_length()):
        sources = g.op("Max", g.op("Sub", g.range(size), 2**step), 0)
        merged = combine([g.op("Gather", part, sources, axis=axis) for part in parts], parts)
        done = g.op("Less", line, 2**step)
        parts = [g.op("Where", done, old, new) for old, new in zip(parts, merged, strict=True)]
    return list(parts)


def _accumulated(
    g: Emitter,
    x: ir.Value,
    axis: int,
    combine: Callable[[ir.Value, ir.Value], ir.Value],
    first: float | None,
    reverse: bool,
) -> ir.Value:
    """With `first`, that comes first and each place leaves out its own element."""
    y = flip(g, x, [axis] * reverse)
    if first is not None:
        y = g.op("Pad", y, [1, -1], first, [axis])
    y.shape = x.shape
    (y,) = _scan(g, [y], axis, lambda earlier, later: [combine(*earlier, *later)])
    return flip(g, y, [axis] * reverse)


@rule("cumprod")
def cumulative_product(
    g: Emitter, x: ir.Value, *, dim: int, exclusive: bool = False, reverse: bool = False
) -> ir.Value:
    if not rank(x):
        return x
    return _accumulated(
        g, x, dim, lambda a, b: g.op("Mul", a, b), 1 if exclusive else None, reverse
    )


@rule("logcumsumexp")
def cumulative_logsumexp(
    g: Emitter, x: ir.Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> ir.Value:
    def combine(a: ir.Value, b: ir.Value) -> ir.Value:
        gap = g.op("Where", g.op("Equal", a, b), 0, g.op("Abs", g.op("Sub", a, b)))  # not inf - inf
        return g.op("Add", g.op("Max", a, b), log1p(g, g.op("Exp", g.op("Neg", gap))))

    if flatten:
        sizes = g.known(g.sizes(x))
        x, axis = g.reshape(x, [-1]), 0
        x.shape = ir.Shape([None if sizes is None else math.prod(sizes)])
    return _accumulated(g, x, axis, combine, -math.inf if exclusive else None, reverse)


@rule("cummax", "cummin")
def running_extreme(
    g: Emitter, x: ir.Value, *, axis: int, dtype: str | int
) -> tuple[ir.Value, ir.Value]:
    """The later of equal elements wins, and NaN beats every number."""
    beats = "GreaterOrEqual" if g.operation.type == "cummax" else "LessOrEqual"

    def combine(earlier: Sequence[ir.Value], later: Sequence[ir.Value]) -> list[ir.Value]:
        wins = g.op(beats, later[0], earlier[0])
        if values.dtype(x).kind not in "iu":
            wins = g.op("Or", wins, g.op("IsNaN", later[0]))
        return [g.op("Where", wins, b, a) for a, b in zip(earlier, later, strict=True)]

    places = g.op("Expand", _line(g, x, axis), g.op("Shape", x))
    best, places = _scan(g, [x, places], axis, combine)
    return best, g.cast(places, paddle_dtype(dtype))


legacy("cumsum", "X @axis")
legacy("cumprod logcumsumexp")
legacy("cummax cummin", "x", "out indices")
