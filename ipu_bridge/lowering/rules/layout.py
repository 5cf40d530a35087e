"""Operators that reshape, reorder, cut or join tensors without looking at their elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder, wrap_axis
from ipu_bridge.dialect.values import constant, dims, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.counted import moving_slice

# An operand in newer opsets, an attribute in older ones.
Ints = ir.Value | Sequence[int]

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def distinct_axes(axes: Sequence[int], of_rank: int) -> list[int]:
    wrapped = [wrap_axis(axis, of_rank) for axis in axes]
    if len(set(wrapped)) < len(wrapped):
        raise Refusal(f"its axes {list(axes)} name one axis twice")
    return wrapped


def stack(g: Builder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    """Join tensors of one shape along a new axis."""
    if len(shapes := {dims(part) for part in parts}) > 1:
        raise Refusal(f"it stacks tensors of different shapes, such as {sorted(shapes)[:2]}")
    return g.concat([g.unsqueeze(part, [axis]) for part in parts], axis)


def unstack(g: Builder, x: ir.Value, axis: int) -> list[ir.Value]:
    """The inverse of `stack`."""
    shape = list(dims(x))
    count = shape.pop(wrap_axis(axis, rank(x)))
    return [g.reshape(part, shape) for part in g.split(x, [1] * count, axis)]


@rule("Reshape")
def reshape(g: Context, x: ir.Value, shape: ir.Value, *, allowzero: int = 0) -> ir.Value:
    target = g.ints(shape, "shape")
    if not allowzero:
        if 0 in target[rank(x) :]:
            raise Refusal(f"its shape {target} copies an axis that {dims(x)} does not have")
        target = [size or dims(x)[axis] for axis, size in enumerate(target)]
    if 0 in dims(x) and 0 in target and target.count(-1) == 1:
        # Any size would fit; the one that the other axes imply keeps an empty batch working.
        implied = math.prod(filter(None, dims(x))) // -math.prod(filter(None, target))
        target[target.index(-1)] = implied
    return g.reshape(x, target)


@rule("Flatten")
def flatten(g: Context, x: ir.Value, *, axis: int = 1) -> ir.Value:
    cut = axis if axis == rank(x) else wrap_axis(axis, rank(x))
    return g.reshape(x, [math.prod(dims(x)[:cut]), math.prod(dims(x)[cut:])])


@rule("Squeeze")
def squeeze(g: Context, x: ir.Value, axes: Ints | None = None) -> ir.Value:
    dropped = {wrap_axis(axis, rank(x)) for axis in g.ints(axes or [], "axes")}
    if any(dims(x)[axis] != 1 for axis in dropped):
        raise Refusal(f"the axes {sorted(dropped)} of {dims(x)} do not all have size 1")
    dropped = dropped or {axis for axis, size in enumerate(dims(x)) if size == 1}
    return g.reshape(x, [size for axis, size in enumerate(dims(x)) if axis not in dropped])


@rule("Unsqueeze")
def unsqueeze(g: Context, x: ir.Value, axes: Ints) -> ir.Value:
    added = g.ints(axes, "axes")
    return g.unsqueeze(x, distinct_axes(added, rank(x) + len(added)))


@rule("Transpose")
def transpose(g: Context, x: ir.Value, *, perm: Sequence[int] | None = None) -> ir.Value:
    return g.transpose(x, range(rank(x))[::-1] if perm is None else perm)


@rule("Concat")
def concat(g: Context, *parts: ir.Value, axis: int) -> ir.Value:
    # PyTorch lets an empty vector join tensors of any rank, and exports it as it is.
    return g.concat([part for part in parts if dims(part) != (0,)] or parts, axis)


@rule("Split")
def split_(
    g: Context,
    x: ir.Value,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[ir.Value, ...]:
    count, length = len(g.node.outputs), dims(x)[wrap_axis(axis, rank(x))]
    sizes = g.ints(split or [], "split")
    if not sizes:
        if num_outputs is None and length % count:
            raise Refusal(f"an axis of size {length} does not divide into {count} equal parts")
        chunk = -(-length // count)
        sizes = [
            len(range(length)[i * chunk : (i + 1) * chunk]) for i in range(num_outputs or count)
        ]
    if len(sizes) != count:
        raise Refusal(f"it makes {len(sizes)} parts for {count} results")
    return tuple(g.split(x, sizes, axis))


@rule("Slice")
def slice_(
    g: Context,
    x: ir.Value,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> ir.Value:
    count = math.prod(dims(starts)) if isinstance(starts, ir.Value) else len(starts)
    chosen = distinct_axes(g.ints(axes or range(count), "axes"), rank(x))
    strides = g.ints(steps or [1] * count, "step")
    if isinstance(starts, ir.Value) and isinstance(ends, ir.Value):
        moves = constant(starts) is None or constant(ends) is None
        if moves and (part := moving_slice(g, x, starts, ends, chosen, strides)):
            return part
    firsts, lasts = g.ints(starts, "start"), g.ints(ends, "end")
    bounds = zip(chosen, firsts, lasts, strides, strict=True)
    return g.slice(x, {axis: _python_slice(dims(x)[axis], *rest) for axis, *rest in bounds})


def _python_slice(size: int, start: int, end: int, step: int) -> slice:
    if step == 0:
        raise Refusal("its step is zero")
    # Going backwards from before the first element, ONNX still takes that element. Exporters
    # write the largest integer for an open end, which ONNX Runtime honours in both directions.
    return slice(max(start, -size), None if end in _OPEN_ENDS else end, step)


@rule("Expand")
def expand(g: Context, x: ir.Value, shape: ir.Value) -> ir.Value:
    return g.expand(x, g.ints(shape, "shape"))


@rule("Tile")
def tile(g: Context, x: ir.Value, repeats: ir.Value) -> ir.Value:
    counts = g.ints(repeats, "repeats")
    if len(counts) != rank(x) or min(counts, default=0) < 0:
        raise Refusal(f"the repeats {counts} do not fit the shape {dims(x)}")
    pairs = list(zip(dims(x), counts, strict=True))
    if all(1 in pair for pair in pairs):
        return g.expand(x, [size * count for size, count in pairs])
    return g.op("Tile", x, counts)


def _channels_lead(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise Refusal(f"its mode {mode!r} is neither 'DCR' nor 'CRD'")
    return mode == "CRD"


@rule("DepthToSpace")
def depth_to_space(g: Context, x: ir.Value, *, blocksize: int, mode: str = "DCR") -> ir.Value:
    batch, depth, height, width = dims(x)
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if _channels_lead(mode):
        parts, order = (channels, *block), (0, 1, 4, 2, 5, 3)
    else:
        parts, order = (*block, channels), (0, 3, 4, 1, 5, 2)
    moved = g.transpose(g.reshape(x, [batch, *parts, height, width]), order)
    return g.reshape(moved, [batch, channels, height * blocksize, width * blocksize])


@rule("SpaceToDepth")
def space_to_depth(g: Context, x: ir.Value, *, blocksize: int, mode: str = "DCR") -> ir.Value:
    batch, channels, height, width = dims(x)
    rows, columns = height // blocksize, width // blocksize
    blocks = g.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    moved = g.transpose(blocks, (0, 1, 3, 5, 2, 4) if _channels_lead(mode) else (0, 3, 5, 1, 2, 4))
    return g.reshape(moved, [batch, channels * blocksize**2, rows, columns])
