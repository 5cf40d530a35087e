"""A scale and shift of an image's channels, inside the next convolution or as BatchNormalization.

ONNX Runtime keeps images in a blocked layout between convolutions. It has to leave that layout for
a Mul or an Add with a constant, but not for these operators.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, F64, Array
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import attributes, constant, dims, operands, rank
from ipu_bridge.runtime.simulator.fused.matching import Names, either_order, private


class _Affine(NamedTuple):
    image: ir.Value
    scale: Array
    shift: Array


def scale_and_shift(out: StandardGraph, name: Names, add: ir.Node) -> str | None:
    # In the blocked layout a plane is summed term by term, which is less accurate.
    is_pooled = any(node.op_type == "GlobalAveragePool" for node in add.outputs[0].consumers())
    if is_pooled or not (found := _affine(add)):
        return None
    zeros, ones = np.zeros_like(found.scale), np.ones_like(found.scale)
    parameters = map(out.constant, (found.scale, found.shift, zeros, ones))
    return out.op("BatchNormalization", name(found.image), *parameters, epsilon=0.0)


def convolution_of_scaled(out: StandardGraph, name: Names, conv: ir.Node) -> str | None:
    """Padding is not shifted, so a convolution that has any cannot take the shift."""
    (x, *parameters), attrs = operands(conv), attributes(conv)
    add = private(x, "Add")
    if not add or any(attrs["pads"]) or not (found := _affine(add)):
        return None
    weight = constant(parameters[0])
    bias = constant(parameters[1]) if parameters[1:] else np.zeros((), F32)
    if weight is None or bias is None:
        return None
    groups = attrs["group"]
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    with np.errstate(all="ignore"):
        scaled = (grouped * found.scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
        sums = np.einsum("goik,gi->go", grouped, found.shift.reshape(groups, -1), dtype=F64)
        shifted = (bias + sums.reshape(-1)).astype(F32)
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        return None
    return out.op("Conv", name(found.image), out.constant(scaled), out.constant(shifted), **attrs)


def _affine(add: ir.Node) -> _Affine | None:
    if rank(add.outputs[0]) != 4 or not (shifted := _with_channel_constant(add)):
        return None
    if not (mul := private(shifted[0], "Mul")) or not (scaled := _with_channel_constant(mul)):
        return None
    return _Affine(*scaled, shifted[1])


def _with_channel_constant(node: ir.Node) -> tuple[ir.Value, Array] | None:
    """The image, and the other operand's number for each channel."""
    shape = dims(node.outputs[0])
    for x, other in either_order(node):
        data, sizes = constant(other), (1,) * (4 - rank(other)) + dims(other)
        is_per_channel = sizes in ((1, 1, 1, 1), (1, shape[1], 1, 1)) and dims(x) == shape
        if is_per_channel and data is not None and np.isfinite(data).all():
            return x, np.full(shape[1], data.reshape(-1), F32)
    return None
