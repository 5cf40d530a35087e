"""Writing into a tensor by slices and by indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import BOOL, I64, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.arithmetic import as_result, where
from ipu_bridge.frontends.paddle.rules.indexing import sliced
from ipu_bridge.frontends.paddle.rules.layout import broadcast_together, stack

_REDUCTIONS = {"assign": "none", "add": "add", "mul": "mul", "multiply": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


@rule("set_value_with_tensor")
def set_slice(
    g: Emitter,
    x: ir.Value,
    value: ir.Value | None,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    literal: Sequence[float] = (),
) -> ir.Value:
    """Slicing the flat positions, as the tensor would be sliced, tells where the values go."""
    if value is None:
        value = g.const(np.reshape(literal, shape), values.dtype(x))
    places = g.reshape(g.range(g.op("Size", x)), g.sizes(x))
    if decrease_axes:  # x[-1] may be saved as -1:0
        is_last = g.op("And", g.op("Equal", g.vector(starts), -1), np.isin(axes, decrease_axes))
        ends = g.op("Where", is_last, np.int64(2**62), g.vector(ends))
    places = sliced(g, places, starts, ends, steps, axes)
    places = g.unsqueeze(places, [axis + index for index, axis in enumerate(none_axes)])
    dropped = [axis + sum(new <= axis for new in none_axes) for axis in decrease_axes]
    places = g.op("Squeeze", places, dropped) if dropped else places
    updates = g.op("Expand", as_result(g, value), g.op("Shape", places))
    flat = (g.reshape(tensor, [-1]) for tensor in (x, places, updates))
    return g.reshape(g.op("ScatterElements", *flat), g.sizes(x))


@rule("set_value")
def set_slice_to_literal(
    g: Emitter,
    x: ir.Value,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    shape: Sequence[int],
    values: Sequence[float],
) -> ir.Value:
    places: Any = {"axes": axes, "decrease_axes": decrease_axes, "none_axes": none_axes}
    return set_slice(g, x, None, starts, ends, steps, **places, shape=shape, literal=values)


_TYPED_VALUES = [f"{kind}_values" for kind in ("bool", "fp16", "fp32", "fp64", "int32", "int64")]
legacy(
    "set_value",
    "Input ValueTensor StartsTensorList*|@starts EndsTensorList*|@ends StepsTensorList*|@steps",
    to="set_value_with_tensor",
    dtype=None,
    **dict.fromkeys(["values", *_TYPED_VALUES], "literal"),
)


@rule("scatter")
def scatter(
    g: Emitter, x: ir.Value, index: ir.Value, updates: ir.Value, *, overwrite: bool = True
) -> ir.Value:
    """Without `overwrite`, the rows named become the sum of their updates."""
    rows = g.reshape(g.cast(index, I64), [-1, 1])
    updates = updates if rank(index) else g.unsqueeze(updates, [0])
    if overwrite:
        return g.op("ScatterND", x, rows, updates)
    zeros = g.op("Expand", g.const(0, values.dtype(x)), g.op("Shape", updates))
    return g.op("ScatterND", g.op("ScatterND", x, rows, zeros), rows, updates, reduction="add")


@rule("scatter_nd_add")
def scatter_nd_add(g: Emitter, x: ir.Value, index: ir.Value, updates: ir.Value) -> ir.Value:
    return g.op("ScatterND", x, g.cast(index, I64), updates, reduction="add")


@rule("index_add")
def index_add(g: Emitter, x: ir.Value, index: ir.Value, terms: ir.Value, *, axis: int) -> ir.Value:
    line = g.reshape(index, [-1] + [1] * (rank(x) - 1 - axis % rank(x)))
    places = g.op("Expand", line, g.op("Shape", terms))
    return g.op("ScatterElements", x, places, terms, axis=axis, reduction="add")


@rule("index_put")
def index_put(
    g: Emitter, x: ir.Value, indices: Sequence[ir.Value], value: ir.Value, *, accumulate: bool
) -> ir.Value:
    if any(values.dtype(index) == BOOL for index in indices):
        mask, trailing = indices[0], rank(x) - rank(indices[0])
        if len(indices) > 1 or (rank(value) > trailing and (value.shape or [0])[0] != 1):
            raise Refusal("it writes a list of values through a mask", "Use paddle.where.")
        update = g.op("Add", x, value) if accumulate else value
        return where(g, g.unsqueeze(mask, range(-trailing, 0)), update, x)
    columns = broadcast_together(g, [g.cast(index, I64) for index in indices])
    shape = [g.op("Shape", columns[0]), *g.sizes(x)[len(indices) :]]
    updates, reduction = g.op("Expand", value, g.vector(shape)), "add" if accumulate else "none"
    return g.op("ScatterND", x, stack(g, columns, axis=-1), updates, reduction=reduction)


@rule("put_along_axis")
def put_along_axis(
    g: Emitter,
    x: ir.Value,
    index: ir.Value,
    updates: ir.Value,
    *,
    axis: int,
    reduce: str,
    include_self: bool = True,
) -> ir.Value:
    if reduce not in _REDUCTIONS or not (include_self or reduce == "assign"):
        raise Refusal(f"reduce={reduce!r} with include_self={include_self} is not supported")
    updates = g.op("Slice", updates, [0] * rank(index), g.op("Shape", index))
    return g.op("ScatterElements", x, index, updates, axis=axis, reduction=_REDUCTIONS[reduce])


legacy("scatter", "X Ids Updates")
legacy("scatter_nd_add", "X Index Updates")
legacy("index_add", "X Index AddValue")
legacy("index_put", "x indices* value", "out")
_RENAMED = {name.capitalize(): name for name in ("axis", "reduce", "include_self")}
legacy("put_along_axis", "Input Index Value", "Result", **_RENAMED)
