"""Fold constant per-channel arithmetic after a layer, such as batch normalisation, into it."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F64, HALF_MAX, Array, Dims
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import replace_node, rewrite
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    dtype,
    is_absent,
    is_constant,
    layout,
    nbytes,
    new_absent,
    operands,
)
from ipu_bridge.lowering.passes.fusion.matching import inherit_origins, sole_reader

_MAX_COPIED_BYTES = 2**16  # a larger weight is not folded if other nodes read it too
_HALF_SMALLEST_NORMAL = 2.0**-14
# In place of absent values, numbers that are neither neutral nor cancel each other.
_SOME_BIAS, _SOME_OPERAND = 1 / math.pi, 0.75


@dataclass
class _Chain:
    """Nodes that together compute `y * scale + shift`, with a value for each channel of y."""

    nodes: list[ir.Node]
    scale: Array
    shift: Array
    is_absent: bool = False  # its numbers are made up, since an operand has no data


def fold_into_weights(graph: ir.Graph) -> None:
    # Readers are counted by address, because a tied weight can be several views of one array.
    read = (value for node in graph for value in operands(node) if is_constant(value))
    readers = Counter(_address(value) for value in read if nbytes(value) > _MAX_COPIED_BYTES)
    with np.errstate(all="ignore"):
        rewrite(graph, functools.partial(_fold, readers))


def _address(value: ir.Value) -> Hashable:
    place = layout(value)
    return place and (place.storage, place.offset)


def _numbers(value: ir.Value | None, if_absent: float) -> Array | None:
    if value is not None and is_absent(value):
        return np.broadcast_to(if_absent, dims(value))
    return constant(value)


def _fold(readers: Counter[Hashable], g: Builder, layer: ir.Node) -> None:
    if layer.op_type not in ("Conv", "ConvTranspose", "Gemm"):
        return
    x, weight, *rest = operands(layer)
    data, element = constant(weight), dtype(weight)
    bias = _numbers(rest[0], _SOME_BIAS) if rest else np.zeros(())
    if not is_constant(weight) or bias is None or element.kind != "f":
        return
    chain = _chain_after(layer)
    new_bias = bias * chain.scale + chain.shift
    if not chain.nodes or _overflows(bias, new_bias):
        return
    if (chain.scale != 1).any():
        if nbytes(weight) > _MAX_COPIED_BYTES and readers[_address(weight)] > 1:
            return
        if data is None or chain.is_absent:
            weight = new_absent(AbsentTensor(element, dims(weight)), weight.name)
        else:
            scaled = _scaled(layer, data, chain.scale)
            underflows = _magnitude(scaled) < _HALF_SMALLEST_NORMAL <= _magnitude(data)
            if underflows or _overflows(data, scaled):
                return
            weight = g.const(scaled, name=weight.name)
    inherit_origins(g, [layer, *chain.nodes])
    shift, name = None, rest[0].name if rest else None
    if new_bias.any() and (chain.is_absent or any(map(is_absent, rest))):
        shift = new_absent(AbsentTensor(element, new_bias.shape), name)
    elif new_bias.any():
        shift = g.const(new_bias, element, name)
    y = g.op(layer.op_type, x, weight, shift, **attributes(layer))
    replace_node(chain.nodes[-1], [g.reshape(y, dims(chain.nodes[-1].outputs[0]))])


def _chain_after(layer: ir.Node) -> _Chain:
    y = layer.outputs[0]
    channels, inner = dims(y)[1], math.prod(dims(y)[2:])
    chain = _Chain([], np.ones(channels), np.zeros(channels))
    reshapes = []
    while (node := sole_reader(y)) is not None:
        if node.op_type == "Reshape":
            reshapes.append(node)
        elif node.op_type in ("Add", "Sub", "Mul", "Div") and dims(node.outputs[0]) == dims(y):
            constant_is_second = node.inputs[0] is y
            other = node.inputs[1] if constant_is_second else node.inputs[0]
            data = _per_channel(_numbers(other, _SOME_OPERAND), dims(y), channels, inner)
            step = None if data is None else _step(node.op_type, data, constant_is_second)
            if step is None:
                break
            chain.nodes += [*reshapes, node]
            chain.is_absent |= is_absent(other)
            chain.scale, chain.shift = chain.scale * step[0], chain.shift * step[0] + step[1]
            reshapes = []
        else:
            break
        y = node.outputs[0]
    return chain


def _per_channel(data: Array | None, shape: Dims, channels: int, inner: int) -> Array | None:
    """A constant as a vector, if it varies only along the axis of `shape` that is the channels."""
    if data is None:
        return None
    if data.size != 1:
        axis = next((i - data.ndim for i, size in enumerate(data.shape) if size == channels), None)
        if axis is None or data.size != channels or math.prod(shape[axis:]) != channels * inner:
            return None
    return data.astype(F64).ravel()


def _step(
    op_type: str, data: Array, constant_is_second: bool
) -> tuple[Array | float, Array | float] | None:
    """The scale and shift that one node applies, given its constant operand `data`."""
    if not np.isfinite(data).all():
        return None
    if op_type == "Div":
        return (1 / data, 0) if constant_is_second and data.all() else None
    if op_type == "Sub":
        return (1, -data) if constant_is_second else (-1, data)
    return (data, 0) if op_type == "Mul" else (1, data)


def _scaled(layer: ir.Node, weight: Array, scale: Array) -> Array:
    """The weight times a scale per channel, in float64 but without a whole float64 copy."""
    attrs = attributes(layer)
    if layer.op_type == "ConvTranspose":  # [input channel, output channel in its group, ...]
        groups = attrs["group"]
        scale = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    elif layer.op_type == "Gemm" and not attrs.get("transB"):
        scale = scale[np.newaxis]
    scale = scale.reshape(scale.shape + (1,) * (weight.ndim - scale.ndim))
    return np.multiply(weight, scale, out=np.empty(weight.shape, weight.dtype))


def _magnitude(data: Array) -> float:
    return float(max(data.max(initial=0), -data.min(initial=0)))


def _overflows(before: Array, after: Array) -> bool:
    """Whether folding takes numbers out of half precision's range, or further out."""
    return not _magnitude(after) <= max(HALF_MAX, _magnitude(before))
