"""Operators whose results are copies of their operands' elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    BOOL,
    DEVICE_DTYPES,
    F32,
    I8,
    U8,
    U32,
    Array,
    Dims,
    DType,
)
from ipu_bridge.dialect.operators import axis_rules
from ipu_bridge.dialect.operators.record import (
    GRAPHCORE,
    NUMBERS,
    SAME_IN_ONNX,
    AxisRule,
    Family,
    Gradient,
    KernelKind,
    Meaning,
    Numerics,
    Operator,
    Results,
    ShapeRule,
)
from ipu_bridge.dialect.shapes import (
    broadcast,
    need,
    need_axes,
    need_in_range,
    scatter_shape,
    static_numbers,
    with_axis,
)
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dims, dtype, operands, rank
from ipu_bridge.errors import Refusal


def _identity_shape(x: ir.Value) -> Dims:
    return dims(x)


def _reshape_shape(x: ir.Value, shape: ir.Value) -> Dims:
    target = tuple(static_numbers(shape))
    fits = math.prod(target) == math.prod(dims(x)) and min(target, default=0) >= 0
    need(fits, f"the shape {dims(x)} cannot be reshaped to {target}")
    return target


def _expand_shape(x: ir.Value, shape: ir.Value) -> Dims:
    target = tuple(static_numbers(shape))
    fits = broadcast(dims(x), target) == target and min(target, default=0) >= 0
    need(fits, f"the shape {dims(x)} cannot be expanded to {target}")
    return target


def _tile_shape(x: ir.Value, repeats: ir.Value) -> Dims:
    counts = static_numbers(repeats)
    fits = len(counts) == rank(x) and min(counts, default=0) >= 0
    need(fits, f"the repeats {counts} do not fit the shape {dims(x)}")
    return tuple(size * count for size, count in zip(dims(x), counts, strict=True))


def _transpose_shape(x: ir.Value, *, perm: Sequence[int]) -> Dims:
    fits = sorted(perm) == list(range(rank(x)))
    need(fits, f"the permutation {list(perm)} does not fit the shape {dims(x)}")
    return tuple(dims(x)[axis] for axis in perm)


def _concat_shape(*parts: ir.Value, axis: int) -> Dims:
    need_axes(parts[0], axis)
    if len({(rank(part), with_axis(dims(part), axis)) for part in parts}) > 1:
        raise Refusal(f"the shapes {[dims(p) for p in parts]} cannot be joined along axis {axis}")
    return with_axis(dims(parts[0]), axis, sum(dims(part)[axis] for part in parts))


def _split_shape(x: ir.Value, *, axis: int, split: Sequence[int]) -> list[Dims]:
    need_axes(x, axis)
    fits = sum(split) == dims(x)[axis] and min(split) >= 0
    need(fits, f"the parts {list(split)} do not add up to axis {axis} of {dims(x)}")
    return [with_axis(dims(x), axis, size) for size in split]


def _slice_shape(x: ir.Value, starts: ir.Value, ends: ir.Value, axes: ir.Value) -> Dims:
    shape = list(dims(x))
    need_axes(x, *static_numbers(axes))
    for start, end, axis in zip(
        static_numbers(starts), static_numbers(ends), static_numbers(axes), strict=True
    ):
        need(0 <= start <= end <= shape[axis], f"{start}:{end} is outside the shape {dims(x)}")
        shape[axis] = end - start
    return tuple(shape)


def _pad_shape(
    x: ir.Value, pads: ir.Value, _: ir.Value | None = None, *, mode: str = "constant"
) -> Dims:
    widths, shape = static_numbers(pads), dims(x)
    fits = len(widths) == 2 * len(shape) and min(widths) >= 0
    if fits and mode == "reflect":
        fits = all(width < size for width, size in zip(widths, shape * 2, strict=True))
    need(fits, f"the pads {widths} do not fit the shape {shape}")
    return tuple(size + widths[i] + widths[i + len(shape)] for i, size in enumerate(shape))


def _gather_shape(x: ir.Value, indices: ir.Value, *, axis: int) -> Dims:
    need_axes(x, axis)
    need_in_range(indices, dims(x)[axis])
    return with_axis(dims(x), axis, *dims(indices))


def _reverse_shape(x: ir.Value, *, dimensions: Sequence[int]) -> Dims:
    need_axes(x, *dimensions)
    return dims(x)


def _subsample_shape(x: ir.Value, *, strides: Sequence[int]) -> Dims:
    return tuple(-(-size // stride) for size, stride in zip(dims(x), strides, strict=True))


def _pad_restrictions(node: ir.Node) -> Iterator[str]:
    given = operands(node)
    if len(given) > 2 and dtype(given[0]) != F32:
        yield "PopART pads only float32 data with a value"


def _stepped(out: StandardGraph, x: str, steps: Mapping[int, int]) -> str:
    far = np.iinfo(np.int64).max - 1
    starts = [0 if step > 0 else -1 for step in steps.values()]
    ends = [far if step > 0 else -far for step in steps.values()]
    return out.op("Slice", x, *map(out.ints, (starts, ends, [*steps], [*steps.values()])))


def _slice(x: Array, starts: Array, ends: Array, axes: Array) -> Array:
    ranges = dict(zip(axes.tolist(), map(slice, starts, ends), strict=True))
    return x[tuple(ranges.get(axis, slice(None)) for axis in range(x.ndim))]


def _pad(x: Array, pads: Array, value: Array | None = None, mode: Any = "constant") -> Array:
    fill: Any = {"constant_values": value} if mode == "constant" and value is not None else {}
    return np.pad(x, pads.reshape(2, -1).T, mode, **fill)


def _movement(
    *,
    dtypes: frozenset[DType],
    roles: str,
    shapes: ShapeRule,
    numpy: Callable[..., Any] | None,
    kernel: KernelKind,
    axes: AxisRule,
    attributes: Mapping[str, Any] | None = None,
    optional: int = 0,
    may_be_empty: tuple[int, ...] = (),
    restrictions: Callable[[ir.Node], Iterator[str]] | None = None,
    domain: str = "",
    standard: Meaning | None = SAME_IN_ONNX,
    gradient: Gradient = Gradient.RULE,
) -> Operator:
    """The optional keywords say how the operator's form differs from a plain function of ONNX."""
    return Operator(
        domain=domain,
        dtypes=dtypes,
        roles=roles,
        optional=optional,
        may_be_empty=may_be_empty,
        attributes=attributes or {},
        restrictions=restrictions,
        shapes=shapes,
        result_dtypes=(None,),
        standard=standard,
        numpy=numpy,
        family=Family.MOVEMENT,
        kernel=kernel,
        axes=axes,
        gradient=gradient,
        results=Results.EXACT,
        numerics=Numerics.KEEPS_MAGNITUDE | Numerics.PASSES_MASKS,
        carries_infinity=True,
        in_place=False,
        pure=True,
    )


_view = functools.partial(_movement, dtypes=DEVICE_DTYPES, kernel=KernelKind.VIEW)

OPERATORS = {
    "Identity": _view(
        roles="d", shapes=_identity_shape, numpy=lambda x: x, axes=axis_rules.same_position
    ),
    "Detach": _view(
        domain=GRAPHCORE,
        roles="d",
        shapes=_identity_shape,
        standard=lambda out, _, x: out.op("Identity", x),
        numpy=lambda x: x,
        axes=axis_rules.same_position,
        gradient=Gradient.STOPPED,
    ),
    "Reshape": _view(
        roles="ds",
        may_be_empty=(1,),
        shapes=_reshape_shape,
        numpy=lambda x, shape: x.reshape(shape.tolist()),
        axes=axis_rules.reshaped,
    ),
    "Expand": _view(
        roles="ds",
        shapes=_expand_shape,
        numpy=lambda x, shape: np.broadcast_to(x, shape.tolist()),
        axes=axis_rules.broadcasting,
    ),
    "Tile": _view(
        roles="ds",
        shapes=_tile_shape,
        numpy=lambda x, repeats: np.tile(x, repeats.tolist()),
        axes=axis_rules.same_position,
    ),
    "Transpose": _view(
        roles="d",
        attributes={"perm": list},
        shapes=_transpose_shape,
        numpy=lambda x, perm: x.transpose(perm),
        axes=axis_rules.permuted,
    ),
    "Split": _view(
        roles="d",
        attributes={"axis": int, "split": list},
        shapes=_split_shape,
        numpy=lambda x, axis, split: np.split(x, np.cumsum(split[:-1], dtype=int), axis),
        axes=axis_rules.same_position,
    ),
    "Slice": _view(roles="dsss", shapes=_slice_shape, numpy=_slice, axes=axis_rules.same_position),
    "Reverse": _view(
        domain=GRAPHCORE,
        roles="d",
        attributes={"dimensions": list},
        shapes=_reverse_shape,
        standard=lambda out, _, x, dimensions: _stepped(out, x, dict.fromkeys(dimensions, -1)),
        numpy=lambda x, dimensions: np.flip(x, tuple(dimensions)),
        axes=axis_rules.flipped,
    ),
    "Subsample": _view(
        domain=GRAPHCORE,
        roles="d",
        attributes={"strides": list},
        shapes=_subsample_shape,
        standard=lambda out, _, x, strides: _stepped(out, x, dict(enumerate(strides))),
        numpy=lambda x, strides: x[tuple(slice(None, None, step) for step in strides)],
        axes=axis_rules.same_position,
    ),
    "Concat": _movement(
        dtypes=DEVICE_DTYPES,
        roles="d*",
        attributes={"axis": int},
        shapes=_concat_shape,
        numpy=lambda *parts, axis: np.concatenate(parts, axis),
        kernel=KernelKind.MAP,
        axes=axis_rules.same_position,
    ),
    "Pad": _movement(
        dtypes=NUMBERS,
        roles="dsf",
        optional=1,
        attributes={"mode": ("constant", "reflect", "edge")},
        restrictions=_pad_restrictions,
        shapes=_pad_shape,
        numpy=_pad,
        kernel=KernelKind.MAP,
        axes=axis_rules.same_position,
    ),
    "Gather": _movement(
        dtypes=NUMBERS | {U32, BOOL, I8, U8},
        roles="di",
        attributes={"axis": int},
        shapes=_gather_shape,
        numpy=np.take,
        kernel=KernelKind.GATHER,
        axes=axis_rules.gathered,
    ),
    "ScatterElements": _movement(
        dtypes=NUMBERS | {U32},
        roles="did",
        attributes={"axis": int},
        shapes=scatter_shape,
        numpy=None,
        kernel=KernelKind.SCATTER,
        axes=axis_rules.scattered,
    ),
}
