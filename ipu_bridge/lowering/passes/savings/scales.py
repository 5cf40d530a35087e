"""Gather the numbers that scale attention's queries, keys and scores, and apply them once.

The usual scale goes into the weights that make the queries, where it costs nothing. If they cannot
take it, it is applied to the queries.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, Array
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.evaluate import evaluate
from ipu_bridge.dialect.rewrite import replace_node, rewrite
from ipu_bridge.dialect.values import (
    add_origins,
    attributes,
    constant,
    dims,
    dtype,
    is_pinned,
    operands,
    origins,
    same_constant,
    scalar,
    source_names,
)
from ipu_bridge.lowering.passes.fusion.matching import (
    made_by,
    operand_orders,
    single_use_producer,
    sole_reader,
)
from ipu_bridge.lowering.passes.savings.readers import Readers

_VIEWS = ("Reshape", "Transpose", "Slice", "Split")
_SMALLEST_FACTOR = 2.0**-6  # with less, small queries would lose digits in half precision
_SMALLEST_PEAK = 2.0**-10  # the same for the largest of the scaled weights
_MOST_STEPS = 32  # searched between a product and its queries' layer; a rotation takes about 15

_Edge = tuple[ir.Node, int]  # a node, and the index of one of its operands


class _Scaling(NamedTuple):
    node: ir.Node
    operand: ir.Value
    factor: float
    stale: list[ir.Value]  # the values that differ once the factor has moved


def fold_attention_scales(graph: ir.Graph) -> None:
    rewrite(graph, functools.partial(_gather_scales, Readers(graph)))


def _gather_scales(readers: Readers, g: Builder, product: ir.Node) -> None:
    if product.op_type != "MatMul" or dtype(product.outputs[0]).kind != "f" or is_pinned(product):
        return
    left, right = operands(product)
    if left.const_value is not None or right.const_value is not None:
        return
    on_left, on_right, after = _before(left), _before(right), _after(product.outputs[0])
    found = [scaling for scaling in (on_left, on_right, after) if scaling]
    factor = math.prod(scaling.factor for scaling in found)
    if not found or not _SMALLEST_FACTOR <= factor < 1:
        return
    # Another number may depend on the inputs' shapes, and each shape would get its own weights.
    is_usual = math.isclose(factor, dims(left)[-1] ** -0.5, rel_tol=2e-3)
    if after and not is_usual:
        return
    start = (product, 0) if on_left is None else _edge_into(on_left)
    is_folded = is_usual and _fold_into_layer(g, readers, start, factor)
    if not is_folded and len(found) == 1:
        scaled_now = math.prod(dims(found[0].operand))
        if on_left or scaled_now <= math.prod(dims(left)):
            return
    for scaling in found:
        add_origins(product, origins(scaling.node))
        for value in scaling.stale:
            source_names(value).clear()
        replace_node(scaling.node, [scaling.operand])
    if not is_folded:
        product.replace_input_with(0, g.mul(operands(product)[0], factor))


def _edge_into(scaling: _Scaling) -> _Edge:
    return scaling.node, operands(scaling.node).index(scaling.operand)


def _scaling(node: ir.Node | None, stale: list[ir.Value]) -> _Scaling | None:
    if node is None or node.op_type not in ("Mul", "Div") or is_pinned(node):
        return None
    for x, other in operand_orders(node):
        number = scalar(other)
        if number and dims(x) == dims(node.outputs[0]):
            return _Scaling(node, x, number if node.op_type == "Mul" else 1 / number, stale)
    return None


def _before(value: ir.Value) -> _Scaling | None:
    stale = [value]
    while view := single_use_producer(value, "Reshape", "Transpose"):
        stale.append(value := operands(view)[0])
    if any(len(each.uses()) != 1 for each in stale):
        return None
    return _scaling(single_use_producer(value, "Mul", "Div"), stale)


def _after(value: ir.Value) -> _Scaling | None:
    stale = [value]
    while (reader := sole_reader(value)) and reader.op_type == "Reshape":
        stale.append(value := reader.outputs[0])
    return _scaling(reader, stale)


def _fold_into_layer(g: Builder, readers: Readers, start: _Edge, factor: float) -> bool:
    """Scale an operand through the columns of the Gemm that it comes from, if nothing else does."""
    edges = _linear_edges(start, [_MOST_STEPS])
    if edges is None:
        return False
    entries = [value for value in map(_operand, edges) if _layer_behind(value)]
    layer, *others = {_layer_behind(value) for value in entries}
    if others or layer is None or not _has_own_weights(layer, readers):
        return False
    columns = _columns_in_views(layer)
    chosen = np.zeros(dims(layer.outputs[0])[1], bool)
    for value in entries:
        chosen[columns[value]] = True
    changed = [value for value, held in columns.items() if chosen[held].any()]
    changed += [value for node, _ in edges if node is not start[0] for value in node.outputs]
    for value in changed:
        unexpected = [use.node for use in value.uses() if (use.node, use.idx) not in edges]
        if value.is_graph_output() or any(node.outputs[0] not in columns for node in unexpected):
            return False
    if not _scale_columns(g, layer, chosen, factor):
        return False
    for value in changed:
        source_names(value).clear()
    return True


def _operand(edge: _Edge) -> ir.Value:
    return operands(edge[0])[edge[1]]


def _layer_behind(value: ir.Value) -> ir.Node | None:
    while view := made_by(value, *_VIEWS):
        value = operands(view)[0]
    return made_by(value, "Gemm")


def _linear_edges(edge: _Edge, steps_left: list[int]) -> set[_Edge] | None:
    """The edges by which a factor on views of Gemms would reach `edge`, and scale all of it."""
    value = _operand(edge)
    if _layer_behind(value):
        return {edge}
    node = value.producer()
    steps_left[0] -= 1
    if node is None or steps_left[0] < 0:
        return None
    if node.op_type in ("Add", "Sub", "Concat"):
        choices = [list(range(len(node.inputs)))]
    elif node.op_type == "Mul":
        choices = [[0], [1]]
    else:
        choices = [[0]] if node.op_type in (*_VIEWS, "Neg", "Subsample") else []
    for indices in choices:
        parts = [_linear_edges((node, index), steps_left) for index in indices]
        if all(parts):
            return {edge}.union(*filter(None, parts))
    return None


def _has_own_weights(layer: ir.Node, readers: Readers) -> bool:
    _, weight, *bias = operands(layer)
    return readers.of(weight) == 1 and all(b.const_value is not None for b in bias)


def _columns_in_views(layer: ir.Node) -> dict[ir.Value, Array]:
    """For a Gemm's result and every view of it, the columns that it holds."""
    y = layer.outputs[0]
    labels: dict[ir.Value, Array] = {y: np.broadcast_to(np.arange(dims(y)[1], dtype=I32), dims(y))}
    pending = [y]
    while pending:
        value = pending.pop()
        for view in (node for node in value.consumers() if node.op_type in _VIEWS):
            given = [labels[value], *map(constant, view.inputs[1:])]
            results = [(I32, dims(result)) for result in view.outputs]
            found = evaluate(view.op_type, given, attributes(view), results)
            labels.update(zip(view.outputs, found, strict=True))
            pending += view.outputs
    return {value: unrepeated(held) for value, held in labels.items()}


def _scale_columns(g: Builder, layer: ir.Node, chosen: Array, factor: float) -> bool:
    _, weight, *bias = operands(layer)
    is_transposed = attributes(layer).get("transB")
    if (data := constant(weight)) is not None:
        first = data[chosen.argmax()] if is_transposed else data[:, chosen.argmax()]
        # One column nearly always settles it, which saves reading the others.
        if _is_faint(first, factor) and _is_faint(
            data.compress(chosen, 0 if is_transposed else 1), factor
        ):
            return False
    scale = np.where(chosen, factor, 1).astype(dtype(weight))
    scales = [scale[:, None] if is_transposed else scale, scale]
    for index, (old, by) in enumerate(zip((weight, *bias), scales, strict=False), 1):
        layer.replace_input_with(index, same_constant(g.mul(old, by), old.name))
    return True


def _is_faint(weights: Array, factor: float) -> bool:
    return float(np.abs(weights).max()) * factor < _SMALLEST_PEAK
