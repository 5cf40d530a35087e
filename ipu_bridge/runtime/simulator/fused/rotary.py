"""A turn of each row's two halves by constant angles, as RotaryEmbedding.

Exporters spell this in many ways, so no spelling is matched. The nodes are read as a linear map
of the two halves, and that map has to be a rotation.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I64, Array, Dims
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import constant, dims, operands, rank, scalar
from ipu_bridge.runtime.simulator.fused.matching import Names, either_order, inner, private

# For each half that a value has, its factors for the first and the second half of the rows.
_Map = list[tuple[Array, Array]]

_ARITHMETIC = ("Add", "Sub", "Mul", "Neg", "Concat")
_MOST_STEPS = 4
_ONE, _ZERO = np.ones((), F32), np.zeros((), F32)


def rotary(out: StandardGraph, name: Names, node: ir.Node) -> str | None:
    shape = dims(node.outputs[0])
    if len(shape) < 3 or 0 in shape or shape[-1] % 2:
        return None
    x = _halved_value(node, _MOST_STEPS)
    if x is None or dims(x) != shape or not (found := _map_of_node(node, x, _MOST_STEPS)):
        return None
    cos, minus_sin, sin, second_cos = np.broadcast_arrays(*found[0], *found[1])
    is_rotation = np.array_equal(cos, second_cos) and np.array_equal(sin, -minus_sin)
    # A factor that is 0 throughout may be a missing term, which no infinity turns to NaN.
    if not (is_rotation and cos.any() and sin.any()):
        return None
    return _write(out, name(x), shape, cos, sin)


def _write(out: StandardGraph, x: str, shape: Dims, cos: Array, sin: Array) -> str | None:
    """The kernel takes the heads, which share their angles, before or after the positions."""
    *outer, second, first, width = shape
    varying = (1,) * (len(shape) - cos.ndim) + cos.shape
    if varying[-2] == 1:
        heads, table = first, (*outer, second, 1, width // 2)
        batch, positions = math.prod(outer), second
        view: Dims = (batch, positions, heads * width)
    elif varying[-3] == 1:
        heads, table = second, (*outer, 1, first, width // 2)
        batch, positions = math.prod(outer), first
        view = (batch, heads, positions, width)
    else:
        return None
    rows = np.arange(batch * positions, dtype=I64).reshape(batch, positions)
    tables = [np.broadcast_to(part, table).reshape(rows.size, -1) for part in (cos, sin)]
    given = [out.reshape(x, view), *map(out.constant, (rows, *tables))]
    turned = out.op("RotaryEmbedding", *given, num_heads=heads, rotary_embedding_dim=width)
    return out.reshape(turned, shape)


def _halved_value(node: ir.Node, steps: int) -> ir.Value | None:
    """The first value, looking back, of which the arithmetic takes a half."""
    for value in operands(node) if steps else ():
        if half := _half(value):
            return half[0]
        if (before := private(value, *_ARITHMETIC)) and (x := _halved_value(before, steps - 1)):
            return x
    return None


def _half(value: ir.Value) -> tuple[ir.Value, int] | None:
    """The value whose rows' first (0) or second (1) half this is."""
    if not (node := inner(value, "Split", "Slice")):
        return None
    x, *outer, width = operands(node)[0], *dims(value)
    if dims(x) != (*outer, 2 * width):
        return None
    if node.op_type == "Split":
        return (x, value.index() or 0) if len(node.outputs) == 2 else None
    bounds = [scalar(given) for given in operands(node)[1:]]
    for index in (0, 1):
        if bounds == [index * width, (index + 1) * width, rank(x) - 1]:
            return x, index
    return None


def _map(value: ir.Value, x: ir.Value, steps: int) -> _Map | None:
    identity = [(_ONE, _ZERO), (_ZERO, _ONE)]
    if value is x:
        return list(identity)
    if half := _half(value):
        return [identity[half[1]]] if half[0] is x else None
    node = private(value, *_ARITHMETIC)
    return _map_of_node(node, x, steps - 1) if node and steps else None


def _map_of_node(node: ir.Node, x: ir.Value, steps: int) -> _Map | None:
    if dims(node.outputs[0])[:-1] != dims(x)[:-1]:
        return None
    if node.op_type == "Mul":
        for value, other in either_order(node):
            if (factor := constant(other)) is not None and dims(value) == dims(node.outputs[0]):
                return _scaled(_map(value, x, steps), factor)
        return None
    maps = [found for value in operands(node) if (found := _map(value, x, steps))]
    if len(maps) != len(node.inputs):
        return None
    if node.op_type == "Neg":
        return _scaled(maps[0], -_ONE)
    if node.op_type == "Concat":
        return [half for found in maps for half in found]
    left, right = maps
    if len(left) != len(right):
        return None
    join = np.add if node.op_type == "Add" else np.subtract
    return [(join(a, c), join(b, d)) for (a, b), (c, d) in zip(left, right, strict=True)]


def _scaled(found: _Map | None, factor: Array) -> _Map | None:
    if not found or not np.isfinite(factor).all():
        return None
    is_uniform = factor.shape[-1:] in ((), (1,))
    parts = [factor] * len(found) if is_uniform else np.split(factor, len(found), axis=-1)
    return [(a * part, b * part) for (a, b), part in zip(found, parts, strict=True)]
