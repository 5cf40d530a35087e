"""Follow the positions along one dimension of a graph's inputs, to see where padding ends up.

Each element is labelled with the position that it stands for. It is padding for every input that
is too short to have that position. A sum or a window stands for its first position: it may feel the
padding, but it is not padding. Labels have size 1 along the axes where they do not vary.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.operators import MIXED, OPERATORS, Family, KernelKind
from ipu_bridge.dialect.shapes import static_numbers, with_axis
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank

_NO_POSITION = -1


def follow_positions(
    graph: ir.Graph, axes: Mapping[ir.Value, Sequence[int]]
) -> dict[ir.Value, Array]:
    """The labels of the values that vary along the dimension, which is on these axes of inputs."""
    labels: dict[ir.Value, Array] = {}
    for value, own in axes.items():
        grids = np.indices(dims(value), np.int32, sparse=True)
        labels[value] = _merged([grids[axis] for axis in own])
    for node in graph:
        given = {i: labels[v] for i, v in enumerate(node.inputs) if v is not None and v in labels}
        for y in node.outputs if given else ():
            found = _rearranged(node, given, y)
            if found is None:
                found = _merged([_carried(node, index, own, y) for index, own in given.items()])
            if (found := _compact(found)).size > 1 or found.item() > 0:
                labels[y] = found
    return labels


def _compact(labels: Array) -> Array:
    labels = unrepeated(labels)
    for axis in range(labels.ndim):
        first = labels[(slice(None),) * axis + (slice(1),)]
        if labels.shape[axis] > 1 and (labels == first).all():
            labels = first
    return labels


def _merged(parts: Sequence[Array]) -> Array:
    """Along the same axes the parts are neighbours, as in a window; along others, a pair."""
    earliest: dict[Dims, Array] = {}
    for part in parts:
        other = earliest.get(part.shape, part)
        both = np.minimum(part, other)
        earliest[part.shape] = np.where(both == _NO_POSITION, np.maximum(part, other), both)
    varying = [part for part in earliest.values() if part.size > 1]
    return functools.reduce(np.maximum, varying or earliest.values())


def _spread(labels: Array, shape: Dims, axes: Sequence[int]) -> Array:
    """The labels at their full size along these axes."""
    sizes = [shape[axis] if axis in axes else size for axis, size in enumerate(labels.shape)]
    return np.broadcast_to(labels, sizes)


def _reshaped(labels: Array, shape: Dims, target: Dims) -> Array:
    """Only the groups of axes along which the labels vary are written out."""
    source_axes: list[int] = []
    sizes, start, begin = [1] * len(target), 0, 0
    for stop in range(1, len(shape) + 1):
        ends = [
            n for n in range(len(target) + 1) if math.prod(target[:n]) == math.prod(shape[:stop])
        ]
        if ends:
            if math.prod(labels.shape[start:stop]) > 1:
                source_axes += range(start, stop)
                sizes[begin : ends[0]] = target[begin : ends[0]]
            start, begin = stop, ends[0]
    return _spread(labels, shape, source_axes).reshape(sizes)


def _rearranged(node: ir.Node, given: Mapping[int, Array], y: ir.Value) -> Array | None:
    """For operators that copy elements from known places, the labels that move with them."""
    x, attrs, labels = operands(node)[0], attributes(node), given.get(0)
    if node.op_type == "Loop":  # its body is not followed, so any position may come first
        return np.full([1] * rank(y), max(part.max() for part in given.values()), np.int32)
    if node.op_type == "Concat":
        axis, none = attrs["axis"], np.full([1] * rank(y), _NO_POSITION, np.int32)
        common = np.broadcast_shapes(*(with_axis(part.shape, axis, 1) for part in given.values()))
        parts = [
            np.broadcast_to(given.get(index, none), with_axis(common, axis, dims(part)[axis]))
            for index, part in enumerate(operands(node))
        ]
        return np.concatenate(parts, axis)
    if labels is None:
        return None
    if node.op_type == "Reshape":
        return _reshaped(labels, dims(x), dims(y))
    indices = constant(node.inputs[1]) if node.op_type == "Gather" else None
    if indices is not None and labels.shape[attrs["axis"]] > 1:
        return labels.take(unrepeated(indices), attrs["axis"])
    return None


def _carried(node: ir.Node, index: int, labels: Array, y: ir.Value) -> Array:
    """The labels that one operand gives to a result, axis by axis."""
    targets: dict[int, int] = {}
    for axis in np.flatnonzero(np.array(labels.shape) > 1).tolist():
        target, taken = _path(node, index, axis, y)
        if target is None or target in targets.values():
            labels = labels.min(axis, keepdims=True)
            continue
        targets[axis] = target
        if taken is not None:
            labels = labels.take(taken, axis, mode="clip")
        elif OPERATORS[node.op_type].kernel is KernelKind.SORT and axis == attributes(node)["axis"]:
            labels = labels.max(axis, keepdims=True)  # any position may come first
    shape = [1] * rank(y)
    for axis, target in targets.items():
        shape[target] = labels.shape[axis]
    order = sorted(range(labels.ndim), key=lambda axis: targets.get(axis, -1))
    return labels.transpose(order).reshape(shape)


def _path(node: ir.Node, index: int, axis: int, y: ir.Value) -> tuple[int | None, Array | None]:
    """The axis of a result that an operand's axis becomes, or None if it is summed away.

    The second item gives the operand's index for each of the result's, unless they are the same.
    """
    operator, x = OPERATORS[node.op_type], node.inputs[index]
    assert x is not None
    if index == 0 and (taken := _sources_along(node, axis, y)) is not None:
        return axis, taken
    target = operator.axes(node, index, axis, y)
    if operator.kernel is KernelKind.MATRIX_PRODUCT and target == MIXED:
        # A constant matrix that fits this axis resamples it.
        matrix = constant(node.inputs[1 - index])
        if matrix is not None and matrix.ndim == 2:
            is_right = index == 0 and not attributes(node).get("transB")
            return rank(y) - 1 - index, (matrix != 0).argmax(0 if is_right else 1)
        return None, None
    if target in (None, MIXED):
        # A softmax, a scan or a scatter combines positions, but gives a result for each.
        selects = operator.kernel is KernelKind.GATHER or operator.family is Family.LAYER
        is_sequence = operator.kernel is KernelKind.RECURRENT and y is node.outputs[0]
        stays = not selects or is_sequence or operator.kernel is KernelKind.NORMALIZATION
        target = axis if stays and (rank(y) >= rank(x)) else None
    if target is None or dims(y)[target : target + 1] != (dims(x)[axis],):
        return None, None
    return target, None


def _sources_along(node: ir.Node, axis: int, y: ir.Value) -> Array | None:
    """For operators that keep their axes, the first index that each index of a result reads."""
    attrs, given, kind = attributes(node), operands(node), OPERATORS[node.op_type].kernel
    if rank(y) != rank(given[0]):
        return None
    size, places = dims(given[0])[axis], np.arange(dims(y)[axis])
    if "kernel_shape" in attrs and axis >= 2:
        stride, before = attrs["strides"][axis - 2], attrs["pads"][axis - 2]
        if kind is KernelKind.TRANSPOSED_CONVOLUTION:
            reach = attrs["kernel_shape"][axis - 2] - 1 + attrs["output_padding"][axis - 2]
            return (places + before - reach) // stride
        return places * stride - max(before, attrs["pads"][axis - 4 + rank(y)])
    match node.op_type:
        case "Resize":
            return places * size // len(places)
        case "Slice":
            starts = dict(zip(static_numbers(given[3]), static_numbers(given[1]), strict=True))
            return places + starts.get(axis, 0)
        case "Split" if axis == attrs["axis"]:
            return places + sum(attrs["split"][: y.index()])
        case "Subsample":
            return places * attrs["strides"][axis]
        case "Reverse" if axis in attrs["dimensions"]:
            return places[::-1]
        case "Tile":
            return places % size
        case "Pad":
            return places - static_numbers(given[1])[axis]
    return None
