"""Operators that write elements by index."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32, I32, I64, Array, Dims
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, need_rank, rule
from ipu_bridge.lowering.rules.indexing import element_axis, flat_positions, wrapped_indices

_REDUCTIONS = {"add": "sum", "mul": "mul", "max": "max", "min": "min"}
# A scatter needs an index for each element that it writes. From this share of a tensor's rows
# on, it is cheaper to gather every row of the result.
_GATHERED_SHARE = 1 / 8


def _scatter(
    g: Context, x: ir.Value, indices: ir.Value, updates: ir.Value, axis: int, reduction: str
) -> ir.Value:
    """Scatter along an axis, with an optional reduction.

    The indices must not be negative, and must broadcast to the updates, which span all other axes
    of `x`.
    """
    if reduction == "mean":
        return _scatter_mean(g, x, indices, updates, axis)
    if reduction != "none" and reduction not in _REDUCTIONS:
        raise Refusal(f"its reduction {reduction!r} is not one of ONNX's")
    if dtype(x) == BOOL:
        counts = _scatter(g, g.cast(x, I32), indices, g.cast(updates, I32), axis, reduction)
        return g.cast(counts, BOOL)
    indices = g.expand(indices, dims(updates))
    if reduction == "none":
        return g.op("ScatterElements", x, indices, updates, axis=axis)
    how = {"axis": axis, "axis_size": dims(x)[axis], "reduction": _REDUCTIONS[reduction]}
    return g.op("ScatterReduce", updates, indices, x, **how)


def _scatter_mean(
    g: Context, x: ir.Value, indices: ir.Value, updates: ir.Value, axis: int
) -> ir.Value:
    """Average the updates with the old value, which counts as one term. Integers round down."""
    whole = dtype(x).kind != "f"
    wide = dtype(x) if dtype(x).itemsize >= 4 else I32 if whole else F32
    spread = [dims(x)[axis] if i == axis else size for i, size in enumerate(dims(indices))]
    with g.full_precision():
        sums = _scatter(g, g.cast(x, wide), indices, g.cast(updates, wide), axis, "add")
        ones = g.full(dims(indices), 1, wide)
        counts = _scatter(g, g.full(spread, 1, wide), indices, ones, axis, "add")
        if whole:
            sums = g.sub(sums, g.op("Mod", sums, counts, fmod=0))
        return g.cast(g.div(sums, counts), dtype(x))


def _paste(
    g: Context, x: ir.Value, block: ir.Value, corner: Sequence[int], axis: int = 0
) -> ir.Value:
    """`x` with `block` written over it at `corner`. They agree in the axes before `axis`."""
    if dims(block) == dims(x):
        return block
    start, length = corner[axis], dims(block)[axis]
    before, covered, after = slice(start), slice(start, start + length), slice(start + length, None)
    if dims(block)[axis + 1 :] != dims(x)[axis + 1 :]:
        block = _paste(g, g.slice(x, {axis: covered}), block, corner, axis + 1)
    return g.concat([g.slice(x, {axis: before}), block, g.slice(x, {axis: after})], axis)


@rule("Scatter", "ScatterElements")
def scatter_elements(
    g: Context,
    x: ir.Value,
    indices: ir.Value,
    updates: ir.Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> ir.Value:
    axis = element_axis(x, indices, axis)
    if dims(indices) != dims(updates):
        raise Refusal(f"its indices have shape {dims(indices)} and its updates {dims(updates)}")
    if 0 in dims(updates):
        return x
    reached = g.slice(x, {i: slice(size) for i, size in enumerate(dims(updates)) if i != axis})
    indices = wrapped_indices(g, indices, dims(x)[axis])
    return _paste(g, x, _scatter(g, reached, indices, updates, axis, reduction), [0] * rank(x))


@rule("ScatterND")
def scatter_nd(
    g: Context, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str = "none"
) -> ir.Value:
    need_rank(indices, 1, "index tensor")
    *batch, depth = dims(indices)
    indexed, row = dims(x)[:depth], dims(x)[depth:]
    if depth > rank(x) or dims(updates) != (*batch, *row):
        raise Refusal(f"indices {dims(indices)} and updates {dims(updates)} do not fit {dims(x)}")
    if 0 in dims(updates):
        return x
    count, total, width = math.prod(batch), math.prod(indexed), math.prod(row)
    positions = g.reshape(flat_positions(g, indices, indexed, total), [count])
    known = constant(positions)
    if reduction == "none" and known is not None and (box := _box(known, indexed)):
        corner, extent = box
        return _paste(g, x, g.reshape(updates, [*extent, *row]), [*corner, *[0] * len(row)])
    rows, updates = g.reshape(x, [total, width]), g.reshape(updates, [count, width])
    if reduction == "none" and width > 1 and count >= total * _GATHERED_SHARE:
        old, new = np.split(np.arange(total + count, dtype=I32), [total])
        sources = g.op("ScatterElements", old, positions, new, axis=0)
        written = g.gather(g.concat([rows, updates], 0), sources, 0)
    else:
        written = _scatter(g, rows, g.reshape(positions, [count, 1]), updates, 0, reduction)
    return g.reshape(written, dims(x))


def _box(positions: Array, shape: Dims) -> tuple[list[int], list[int]] | None:
    """The corner and extent of the box that the positions fill in order, as `x[a:b] = y` does."""
    if not shape:
        return None
    coordinates = np.array(np.unravel_index(positions, shape))
    corner, extent = coordinates[:, 0], coordinates[:, -1] - coordinates[:, 0] + 1
    if extent.min() < 1 or extent.prod() != positions.size:
        return None
    in_order = np.indices(extent.tolist()).reshape(len(shape), -1) + corner[:, None]
    return (corner.tolist(), extent.tolist()) if np.array_equal(coordinates, in_order) else None


@rule("TensorScatter")
def tensor_scatter(
    g: Context,
    cache: ir.Value,
    update: ir.Value,
    starts: ir.Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> ir.Value:
    axis = wrap_axis(axis, rank(cache))
    capacity, length = dims(cache)[axis], dims(update)[axis]
    expected = (*dims(cache)[:axis], length, *dims(cache)[axis + 1 :])
    if axis == 0 or length > capacity or dims(update) != expected:
        raise Refusal(f"an update {dims(update)} does not fit axis {axis} of {dims(cache)}")
    if mode not in ("linear", "circular"):
        raise Refusal(f"its mode {mode!r} is neither 'linear' nor 'circular'")
    if 0 in dims(update):
        return cache
    starts = starts or g.const([0], I64)
    known = constant(starts)
    if known is not None and 0 <= known.min() == known.max() <= capacity - length:
        corner = [int(known.min()) * (i == axis) for i in range(rank(cache))]
        return _paste(g, cache, update, corner)
    steps = np.arange(length, dtype=dtype(starts)).reshape(-1, *[1] * (rank(cache) - axis - 1))
    positions = g.add(g.unsqueeze(starts, range(1, rank(cache))), steps)
    if mode == "circular":
        positions = g.op("Mod", positions, capacity, fmod=0)
    return _scatter(g, cache, wrapped_indices(g, positions, capacity), update, axis, "none")


@rule("Col2Im")
def col2im(
    g: Context,
    x: ir.Value,
    image_shape: ir.Value,
    block_shape: ir.Value,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> ir.Value:
    """Each pixel gathers and sums what the blocks hold for it; all channels share the indices."""
    image, block = g.ints(image_shape, "image shape"), g.ints(block_shape, "block shape")
    spatial = len(image)
    gaps, steps = dilations or [1] * spatial, strides or [1] * spatial
    pads = pads or [0] * 2 * spatial
    if any(step < 1 for step in steps):
        raise Refusal(f"its strides {list(steps)} are not all positive")
    counts = [
        (size + pads[i] + pads[i + spatial] - gaps[i] * (block[i] - 1) - 1) // steps[i] + 1
        for i, size in enumerate(image)
    ]
    batch, depth, blocks = dims(x)
    if min(*counts, *block) < 1 or blocks != math.prod(counts) or depth % math.prod(block):
        raise Refusal(f"the shape {dims(x)} does not hold the {block} blocks of a {image} image")
    channels = depth // math.prod(block)
    g.reserve([2 * spatial, *block, *counts], I64)
    grid = np.indices([*block, *counts]).reshape(2 * spatial, -1)
    pixels = [grid[i] * gaps[i] + grid[i + spatial] * steps[i] - pads[i] for i in range(spatial)]
    columns = g.reshape(x, [batch * channels, math.prod(block) * blocks])
    with_zero = g.concat([columns, g.full([batch * channels, 1], 0, dtype(x))], 1)
    terms = g.gather(with_zero, _contributors(g, np.array(pixels), image), 1)
    sums = g.reduce("ReduceSum", terms, [1] if dims(terms)[1] > 1 else [])
    return g.reshape(sums, [batch, channels, *image])


def _contributors(g: Context, pixels: Array, image: Sequence[int]) -> Array:
    """For each pixel of the image, a column of the places in `pixels` that name it.

    Short columns are filled with the index one past the last.
    """
    inside = np.flatnonzero(((pixels >= 0) & (np.less(pixels.T, image).T)).all(axis=0))
    targets = np.ravel_multi_index(tuple(pixels[:, inside]), image)
    order = np.argsort(targets, kind="stable")
    targets = targets[order]
    turns = np.arange(targets.size) - np.searchsorted(targets, targets)
    shape = (int(turns.max(initial=0)) + 1, math.prod(image))
    g.reserve(shape, I32)
    table = np.full(shape, pixels.shape[1], I32)
    table[turns, targets] = inside[order]
    return table
