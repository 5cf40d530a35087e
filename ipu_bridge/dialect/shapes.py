"""The dtypes and shapes of a dialect operator's results.

Each function takes the operands, then the attributes as keywords, and refuses operands that do
not fit together or are not in the dialect's normal form.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I64, Dims, DType
from ipu_bridge.dialect.operators import (
    DATA,
    ELEMENTWISE,
    OPERATORS,
    POSITION_OUTPUTS,
    SIDE_RESULTS,
)
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal

_PREDICATES = frozenset({"Equal", "Less", "Greater", "IsNaN", "IsInf"})
_ShapeRule = Callable[..., Dims | list[Dims]]
_RULES: dict[str, _ShapeRule] = {}


def infer(
    op_type: str, inputs: Sequence[ir.Value | None], attrs: Mapping[str, Any]
) -> list[tuple[DType, Dims]]:
    operator = OPERATORS[op_type]
    elements = {dtype(v) for i, v in enumerate(inputs) if v and operator.role(i) == DATA}
    if len(elements) != 1:
        raise Refusal(f"its operands mix the dtypes {', '.join(sorted(map(str, elements)))}")
    element = elements.pop()
    if op_type in ELEMENTWISE:
        if op_type == "Cast":
            element = ir.DataType(attrs["to"]).numpy()
        shape = broadcast(*(dims(v) for v in inputs if v))
        return [(BOOL if op_type in _PREDICATES else element, shape)]
    found = _RULES[op_type](*inputs, **attrs)
    positions = POSITION_OUTPUTS.get(op_type)
    shapes = found if isinstance(found, list) else [found]
    elements_by_index = [element, *[SIDE_RESULTS.get(op_type, element)] * (len(shapes) - 1)]
    return [(I64 if i == positions else elements_by_index[i], s) for i, s in enumerate(shapes)]


def broadcast(*shapes: Dims) -> Dims:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            width = max(len(shape), len(result))
            pairs = list(zip(*((1,) * (width - len(s)) + s for s in (result, shape)), strict=True))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise Refusal(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def _shapes(*op_types: str) -> Callable[[_ShapeRule], _ShapeRule]:
    def register(function: _ShapeRule) -> _ShapeRule:
        _RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def _need(condition: object, cause: str) -> None:
    if not condition:
        raise Refusal(cause)


def _static(value: ir.Value) -> list[Any]:
    data = constant(value)
    if data is None:
        raise Refusal("an operand that PopART reads while building is not a constant")
    return data.ravel().tolist()


def _need_axes(x: ir.Value, *axes: int) -> None:
    valid = all(0 <= axis < rank(x) for axis in axes) and len(set(axes)) == len(axes)
    _need(valid, f"the axes {list(axes)} do not fit the shape {dims(x)}")


def _replaced(shape: Dims, axis: int, *sizes: int) -> Dims:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@_shapes("Identity")
def _identity(x: ir.Value) -> Dims:
    return dims(x)


@_shapes("Reshape")
def _reshape(x: ir.Value, shape: ir.Value) -> Dims:
    target = tuple(_static(shape))
    fits = math.prod(target) == math.prod(dims(x)) and min(target, default=0) >= 0
    _need(fits, f"the shape {dims(x)} cannot be reshaped to {target}")
    return target


@_shapes("Expand")
def _expand(x: ir.Value, shape: ir.Value) -> Dims:
    target = tuple(_static(shape))
    fits = broadcast(dims(x), target) == target and min(target, default=0) >= 0
    _need(fits, f"the shape {dims(x)} cannot be expanded to {target}")
    return target


@_shapes("Tile")
def _tile(x: ir.Value, repeats: ir.Value) -> Dims:
    counts = _static(repeats)
    fits = len(counts) == rank(x) and min(counts, default=0) >= 0
    _need(fits, f"the repeats {counts} do not fit the shape {dims(x)}")
    return tuple(size * count for size, count in zip(dims(x), counts, strict=True))


@_shapes("Transpose")
def _transpose(x: ir.Value, *, perm: Sequence[int]) -> Dims:
    fits = sorted(perm) == list(range(rank(x)))
    _need(fits, f"the permutation {list(perm)} does not fit the shape {dims(x)}")
    return tuple(dims(x)[axis] for axis in perm)


@_shapes("Concat")
def _concat(*parts: ir.Value, axis: int) -> Dims:
    _need_axes(parts[0], axis)
    if len({(rank(part), _replaced(dims(part), axis)) for part in parts}) > 1:
        raise Refusal(f"the shapes {[dims(p) for p in parts]} cannot be joined along axis {axis}")
    return _replaced(dims(parts[0]), axis, sum(dims(part)[axis] for part in parts))


@_shapes("Split")
def _split(x: ir.Value, *, axis: int, split: Sequence[int]) -> list[Dims]:
    _need_axes(x, axis)
    fits = sum(split) == dims(x)[axis] and min(split) >= 0
    _need(fits, f"the parts {list(split)} do not add up to axis {axis} of {dims(x)}")
    return [_replaced(dims(x), axis, size) for size in split]


@_shapes("Slice")
def _slice(x: ir.Value, starts: ir.Value, ends: ir.Value, axes: ir.Value) -> Dims:
    shape = list(dims(x))
    _need_axes(x, *_static(axes))
    for start, end, axis in zip(_static(starts), _static(ends), _static(axes), strict=True):
        _need(0 <= start <= end <= shape[axis], f"{start}:{end} is outside the shape {dims(x)}")
        shape[axis] = end - start
    return tuple(shape)


@_shapes("Pad")
def _pad(x: ir.Value, pads: ir.Value, _: ir.Value | None = None, *, mode: str = "constant") -> Dims:
    widths, shape = _static(pads), dims(x)
    fits = len(widths) == 2 * len(shape) and min(widths) >= 0
    if fits and mode == "reflect":
        fits = all(width < size for width, size in zip(widths, shape * 2, strict=True))
    _need(fits, f"the pads {widths} do not fit the shape {shape}")
    return tuple(size + widths[i] + widths[i + len(shape)] for i, size in enumerate(shape))


def _need_in_range(indices: ir.Value, size: int) -> None:
    known = constant(indices)
    if known is not None and known.size:
        low, high = known.min(), known.max()
        _need(low >= 0, f"the index {low} is outside an axis of size {size}")
        _need(high < size, f"the index {high} is outside an axis of size {size}")


@_shapes("Gather")
def _gather(x: ir.Value, indices: ir.Value, *, axis: int) -> Dims:
    _need_axes(x, axis)
    _need_in_range(indices, dims(x)[axis])
    return _replaced(dims(x), axis, *dims(indices))


@_shapes("ScatterElements")
def _scatter(x: ir.Value, indices: ir.Value, updates: ir.Value, *, axis: int) -> Dims:
    _need_axes(x, axis)
    _need_in_range(indices, dims(x)[axis])
    fits = dims(indices) == dims(updates) and rank(updates) == rank(x)
    fits = fits and _replaced(dims(updates), axis) == _replaced(dims(x), axis)
    _need(fits, f"indices {dims(indices)} and updates {dims(updates)} do not fit {dims(x)}")
    return dims(x)


@_shapes("ScatterReduce")
def _scatter_reduce(
    updates: ir.Value, indices: ir.Value, x: ir.Value, *, axis: int, axis_size: int, reduction: str
) -> Dims | list[Dims]:
    _need(dims(x)[axis] == axis_size, f"axis_size {axis_size} does not fit the shape {dims(x)}")
    return _scatter(x, indices, updates, axis=axis)


@_shapes("Reverse")
def _reverse(x: ir.Value, *, dimensions: Sequence[int]) -> Dims:
    _need_axes(x, *dimensions)
    return dims(x)


@_shapes("Subsample")
def _subsample(x: ir.Value, *, strides: Sequence[int]) -> Dims:
    return tuple(-(-size // stride) for size, stride in zip(dims(x), strides, strict=True))


@_shapes("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean")
def _reduce(x: ir.Value, *, axes: Sequence[int], keepdims: int) -> Dims:
    _need(axes, "a reduction must list its axes")
    _need_axes(x, *axes)
    kept = (1 if axis in axes else size for axis, size in enumerate(dims(x)))
    return tuple(size for axis, size in enumerate(kept) if keepdims or axis not in axes)


@_shapes("ArgMax", "ArgMin")
def _position(x: ir.Value, *, axis: int, keepdims: int) -> Dims | list[Dims]:
    return _reduce(x, axes=[axis], keepdims=keepdims)


@_shapes("TopK")
def _top_k(x: ir.Value, k: ir.Value, *, axis: int, largest: int = 1) -> list[Dims]:
    _need_axes(x, axis)
    (count,) = _static(k)
    _need(0 <= count <= dims(x)[axis], f"k = {count} does not fit axis {axis} of {dims(x)}")
    return [_replaced(dims(x), axis, count)] * 2


@_shapes("CumSum")
def _cumulative_sum(x: ir.Value, axis: ir.Value, **_: int) -> Dims:
    _need_axes(x, *_static(axis))
    return dims(x)


@_shapes("Softmax", "LogSoftmax")
def _softmax(x: ir.Value, *, axis: int) -> Dims:
    _need(axis == rank(x) - 1 >= 0, "opset 11 flattens the axes after `axis`; it must be the last")
    return dims(x)


@_shapes("MatMul")
def _matmul(a: ir.Value, b: ir.Value) -> Dims:
    left, right = dims(a), dims(b)
    fits = min(len(left), len(right)) >= 2 and left[-1] == right[-2]
    _need(fits, f"matrices of shapes {left} and {right} cannot be multiplied")
    return (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])


@_shapes("Gemm")
def _gemm(a: ir.Value, b: ir.Value, bias: ir.Value | None = None, *, transB: int = 0) -> Dims:
    left, right = dims(a), dims(b)[::-1] if transB else dims(b)
    fits = len(left) == len(right) == 2 and left[1] == right[0]
    _need(fits, f"matrices of shapes {left} and {right} cannot be multiplied")
    shape = (left[0], right[1])
    if bias:
        _need(broadcast(shape, dims(bias)) == shape, f"the bias {dims(bias)} does not fit {shape}")
    return shape


def _need_window(x: ir.Value, kernel: Sequence[int], strides: Sequence[int], pads: Any) -> None:
    fits = rank(x) - 2 == len(kernel) == len(strides) == len(pads) / 2 > 0
    fits = fits and min(*kernel, *strides) > 0 and min(pads) >= 0
    cause = f"kernel {list(kernel)}, strides {list(strides)} and pads {list(pads)}"
    _need(fits, f"{cause} do not fit the shape {dims(x)}")


def _need_per_channel(channels: int, *parameters: ir.Value | None) -> None:
    for value in filter(None, parameters):
        _need(dims(value) == (channels,), f"{dims(value)} is not one value for {channels} channels")


def _window_counts(
    x: ir.Value, extents: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Dims:
    _need_window(x, extents, strides, pads)
    padded = [size + pads[i] + pads[i + len(extents)] for i, size in enumerate(dims(x)[2:])]
    counts = tuple((p - e) // s + 1 for p, e, s in zip(padded, extents, strides, strict=True))
    _need(min(counts) > 0, f"the window {list(extents)} is larger than the padded input {padded}")
    return counts


@_shapes("Conv")
def _conv(
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    group: int,
) -> Dims:
    filters, channels, *kernel = dims(weight)
    fits = kernel == list(kernel_shape) and dims(x)[1] == channels * group and filters % group == 0
    _need(fits, f"weights {dims(weight)} in {group} group(s) do not fit the input {dims(x)}")
    _need_per_channel(filters, bias)
    extents = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    return (dims(x)[0], filters, *_window_counts(x, extents, strides, pads))


@_shapes("ConvTranspose")
def _conv_transpose(
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    output_padding: Sequence[int],
    group: int,
) -> Dims:
    channels, filters, *kernel = dims(weight)
    fits = kernel == list(kernel_shape) and dims(x)[1] == channels and channels % group == 0
    _need(fits, f"weights {dims(weight)} in {group} group(s) do not fit the input {dims(x)}")
    _need_window(x, kernel, strides, pads)
    _need_per_channel(filters * group, bias)
    sizes = [
        (size - 1) * strides[i] + kernel[i] + output_padding[i] - pads[i] - pads[i + len(kernel)]
        for i, size in enumerate(dims(x)[2:])
    ]
    _need(min(sizes) > 0, f"the pads {list(pads)} leave no output")
    return (dims(x)[0], filters * group, *sizes)


@_shapes("MaxPool", "AveragePool")
def _pool(
    x: ir.Value, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Dims:
    counts = _window_counts(x, kernel_shape, strides, pads)
    narrow = all(pad < size for pad, size in zip(pads, [*kernel_shape] * 2, strict=True))
    _need(narrow, f"the pads {list(pads)} are as wide as the window {list(kernel_shape)}")
    return (*dims(x)[:2], *counts)


@_shapes("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(x: ir.Value) -> Dims:
    _need(rank(x) >= 3, f"the shape {dims(x)} has no spatial axis")
    return (*dims(x)[:2], *[1] * (rank(x) - 2))


@_shapes("BatchNormalization")
def _batch_norm(x: ir.Value, *parameters: ir.Value, epsilon: float, momentum: float) -> list[Dims]:
    _need(rank(x) >= 3, "PopART's batch normalisation needs rank 3 or more")
    _need_per_channel(dims(x)[1], *parameters)
    return [dims(x), *[dims(x)[1:2]] * 4]


@_shapes("Dropout")
def _dropout(x: ir.Value, *, ratio: float) -> list[Dims]:
    _need(0 <= ratio < 1, f"the ratio {ratio} is not from 0 to below 1")
    return [dims(x)] * 2


@_shapes("GroupNormalization")
def _group_norm(x: ir.Value, *parameters: ir.Value, num_groups: int, epsilon: float) -> list[Dims]:
    fits = rank(x) >= 2 and num_groups > 0 and dims(x)[1] % num_groups == 0
    _need(fits, f"the channels of {dims(x)} do not divide into {num_groups} groups")
    _need_per_channel(dims(x)[1], *parameters)
    statistics = (dims(x)[0] * num_groups,)
    return [dims(x), statistics, statistics]


@_shapes("Resize")
def _resize(x: ir.Value, _: ir.Value, scales: ir.Value, **modes: str) -> Dims:
    factors = np.array(_static(scales), np.float32)
    _need(len(factors) == rank(x), f"the scales {factors} do not fit the shape {dims(x)}")
    return tuple(np.floor(np.array(dims(x), np.float32) * factors).astype(int).tolist())


def _recurrent_shapes(gates: int, states: int) -> _ShapeRule:
    def shapes(x: ir.Value, *rest: ir.Value | None, hidden_size: int, **_: int) -> list[Dims]:
        steps, batch, features = dims(x)
        rows, state = gates * hidden_size, (1, batch, hidden_size)
        wanted = [(1, rows, features), (1, rows, hidden_size), (1, 2 * rows), None, state, state]
        for value, shape in zip(rest, wanted, strict=False):
            if value:
                _need(dims(value) == shape, f"an operand has shape {dims(value)}, not {shape}")
        return [(steps, *state), *[state] * states]

    return shapes


_RULES.update(
    LSTM=_recurrent_shapes(4, 2), GRU=_recurrent_shapes(3, 1), RNN=_recurrent_shapes(1, 1)
)
