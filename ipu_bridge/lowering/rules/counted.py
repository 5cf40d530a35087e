"""Slices and ranges that move with a loop's counter, and have one size in all its trips."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64, Array
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.lowering.registry import Context


def moving_slice(
    g: Context,
    x: ir.Value,
    starts: ir.Value,
    ends: ir.Value,
    axes: Sequence[int],
    steps: Sequence[int],
) -> ir.Value | None:
    """None unless the counters of the enclosing loop decide the bounds."""
    if g.trips is None or min(steps) < 1:
        return None
    sizes = np.array([dims(x)[axis] for axis in axes])

    def placed(bounds: Array) -> Array:
        return np.clip(bounds, -sizes, sizes) + np.where(bounds < 0, sizes, 0)

    def shifts_and_lengths(firsts: Array, lasts: Array) -> Array:
        lengths = np.maximum(0, -((placed(firsts) - placed(lasts)) // np.array(steps)))
        return np.stack(np.broadcast_arrays(placed(firsts) - firsts, lengths), axis=-1)

    found = g.trips.same_in_all(shifts_and_lengths, starts, ends)
    if found is None:
        return None
    for index, (shift, length) in enumerate(found.tolist()):
        if length != sizes[index]:
            first = g.cast(g.slice(g.reshape(starts, [-1]), {0: slice(index, index + 1)}), I64)
            x = g.gather(x, g.add(first, shift + steps[index] * np.arange(length)), axes[index])
    return x


def moving_range(g: Context, start: ir.Value, limit: ir.Value, step: int) -> ir.Value | None:
    """None unless the counters of the enclosing loop decide the bounds, which are integers."""
    if g.trips is None or dtype(start).kind != "i" or step == 0:
        return None
    found = g.trips.same_in_all(lambda a, b: np.maximum(0, -((a - b) // step)), start, limit)
    if found is None:
        return None
    g.reserve([found.item()], I64)
    return g.add(g.reshape(start, []), step * np.arange(found.item(), dtype=dtype(start)))
