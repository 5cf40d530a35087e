"""Find layer normalisation written as arithmetic, and make it one GroupNormalization.

Besides being faster, the fused node keeps its squares out of half precision.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, dims, operands, rank
from ipu_bridge.lowering.idioms.norms import as_features, is_per_feature, layer_norm
from ipu_bridge.lowering.passes.fusion.matching import (
    inherit_origins,
    is_closed,
    made_by,
    operand_orders,
    producer_behind_reshape,
    uniform,
)


@dataclass(frozen=True)
class _Mean:
    """The mean of `x` over the axes from `axis` on, in a shape that lines up with `x`."""

    x: ir.Value
    axis: int
    nodes: tuple[ir.Node, ...]


@dataclass(frozen=True)
class _Deviation:
    """sqrt(variance + epsilon) of the rows that `mean` is taken over, or its inverse."""

    mean: _Mean
    epsilon: float
    nodes: tuple[ir.Node, ...]


def fuse_layer_norm(graph: ir.Graph) -> None:
    rewrite(graph, _fuse)


def _fuse(g: Builder, node: ir.Node) -> ir.Value | None:
    """Fuse the normalisation that ends at this node, or add a scale or bias to a fused one."""
    if node.op_type == "Div":
        centred, divisor = operands(node)
        return _standardized(g, node, centred, _deviation(divisor))
    if node.op_type not in ("Mul", "Add"):
        return None
    for a, b in operand_orders(node):
        if node.op_type == "Mul":
            fused = _standardized(g, node, a, _inverse_deviation(b))
        else:
            fused = _distributed(g, node, a, b)
        if (fused := fused or _with_parameter(g, node, a, b)) is not None:
            return fused
    return None


def _mean(value: ir.Value) -> _Mean | None:
    reshape = made_by(value, "Reshape")
    node = made_by(value if reshape is None else operands(reshape)[0], "ReduceMean")
    if node is None:
        return None
    (x,), axes = operands(node), sorted(attributes(node)["axes"])
    aligned_shape = dims(x)[: axes[0]] + (1,) * len(axes)
    if axes != list(range(axes[0], rank(x))) or dims(value) != aligned_shape:
        return None
    return _Mean(x, axes[0], (node,) if reshape is None else (node, reshape))


def _centring(value: ir.Value) -> _Mean | None:
    """The mean in `x - mean(x)`, with the subtraction among its nodes."""
    node = made_by(value, "Sub")
    mean = None if node is None else _mean(operands(node)[1])
    if node is None or mean is None or mean.x is not node.inputs[0]:
        return None
    return _Mean(mean.x, mean.axis, (*mean.nodes, node))


def _variance_plus_epsilon(value: ir.Value, *after: ir.Node) -> _Deviation | None:
    add = made_by(value, "Add")
    if add is None:
        return None
    for a, b in operand_orders(add):
        variance, epsilon = _mean(a), uniform(b)
        square = None if variance is None else made_by(variance.x, "Mul", "Pow")
        if variance is None or square is None or epsilon is None or epsilon < 0:
            continue
        base, other = operands(square)
        squared = other is base if square.op_type == "Mul" else uniform(other) == 2
        mean = _centring(base) if squared and dims(base) == dims(variance.x) else None
        if mean is not None and mean.axis == variance.axis:
            return _Deviation(mean, epsilon, (*mean.nodes, square, *variance.nodes, add, *after))
    return None


def _deviation(value: ir.Value, *after: ir.Node) -> _Deviation | None:
    node = made_by(value, "Sqrt", "Pow")
    if node is None or (node.op_type == "Pow" and uniform(operands(node)[1]) != 0.5):
        return None
    return _variance_plus_epsilon(operands(node)[0], node, *after)


def _inverse_deviation(value: ir.Value) -> _Deviation | None:
    node = made_by(value, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    first, last = operands(node)[0], operands(node)[-1]
    if node.op_type == "Pow":
        return _variance_plus_epsilon(first, node) if uniform(last) == -0.5 else None
    return _deviation(last, node) if node.op_type == "Reciprocal" or uniform(first) == 1 else None


def _standardized(
    g: Builder, root: ir.Node, centred: ir.Value, deviation: _Deviation | None
) -> ir.Value | None:
    """Match (x - mean) / deviation."""
    mean = None if deviation is None else _centring(centred)
    if deviation is None or mean is None or not _same_rows(mean, deviation.mean):
        return None
    return _replacement(g, root, deviation, mean.nodes)


def _distributed(g: Builder, root: ir.Node, a: ir.Value, b: ir.Value) -> ir.Value | None:
    """Match TensorFlow's form, x * k + (bias - mean * k), where k = scale / deviation."""
    product, difference = made_by(a, "Mul"), made_by(b, "Sub")
    if product is None or difference is None:
        return None
    bias, subtrahend = operands(difference)
    offset = made_by(subtrahend, "Mul")
    if offset is None:
        return None
    for x, k in operand_orders(product):
        mean = next((_mean(m) for m, other in operand_orders(offset) if other is k), None)
        factor = made_by(k, "Mul")
        if mean is None or mean.x is not x or factor is None:
            continue
        for inverse, scale in operand_orders(factor):
            deviation = _inverse_deviation(inverse)
            if deviation is not None and _same_rows(mean, deviation.mean):
                others = (*mean.nodes, factor, product, offset, difference)
                return _replacement(g, root, deviation, others, scale, bias)
    return None


def _same_rows(a: _Mean, b: _Mean) -> bool:
    return a.x is b.x and a.axis == b.axis


def _replacement(
    g: Builder,
    root: ir.Node,
    deviation: _Deviation,
    others: tuple[ir.Node, ...],
    *parameters: ir.Value,
) -> ir.Value | None:
    mean, inner = deviation.mean, (*deviation.nodes, *others)
    if dims(root.outputs[0]) != dims(mean.x) or not is_closed(inner, root):
        return None
    inherit_origins(g, [*inner, root], "LayerNormalization")
    return layer_norm(g, mean.x, mean.axis, deviation.epsilon, *parameters)


def _with_parameter(g: Builder, root: ir.Node, y: ir.Value, parameter: ir.Value) -> ir.Value | None:
    """Give a layer normalisation the scale or the bias that it does not have yet."""
    nodes = producer_behind_reshape(y, "GroupNormalization")
    if not nodes or parameter is y or dims(root.outputs[0]) != dims(y):
        return None
    x, scale, bias = operands(nodes[0])
    attrs = attributes(nodes[0])
    axis = next((i for i in range(rank(y)) if math.prod(dims(y)[i:]) == dims(x)[-1]), None)
    if rank(x) != 2 or axis is None or not is_per_feature(parameter, y, axis):
        return None
    if uniform(bias) != 0 or (root.op_type == "Mul" and uniform(scale) != 1):
        return None
    inherit_origins(g, [*nodes, root])
    flat = as_features(g, parameter, dims(y)[axis:])
    scale, bias = (flat, bias) if root.op_type == "Mul" else (scale, flat)
    return g.reshape(g.op("GroupNormalization", x, scale, bias, **attrs), dims(y))
