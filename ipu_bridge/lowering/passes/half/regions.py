"""Choose the nodes that compute in float32."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.operators import OPERATORS, PRODUCTS
from ipu_bridge.dialect.values import dtype, is_pinned, operands
from ipu_bridge.lowering.passes.half.backward import Needs, find_needs
from ipu_bridge.lowering.passes.half.forward import Estimates
from ipu_bridge.lowering.passes.half.uses import Use

_RETURNED = Use.LARGE | Use.SMALL | Use.WHOLE


def has_half(graph: ir.Graph) -> bool:
    return any(dtype(v) == F16 for node in graph for v in (*operands(node), *node.outputs))


def is_half_source(graph: ir.Graph) -> bool:
    """Whether the model's author chose half precision, and so chose its float32 parts too.

    A model whose products are all float32 is one only if it both takes and returns half precision.
    """
    products = {dtype(node.outputs[0]) for node in graph if node.op_type in PRODUCTS}
    if products == {F32}:
        return all(F16 in map(dtype, ports) for ports in (graph.inputs, graph.outputs))
    return has_half(graph)


def float32_nodes(
    graph: ir.Graph, given: set[ir.Node], carried: Mapping[ir.Value, ir.Value]
) -> set[ir.Node]:
    """`given`, and the nodes that write or read a value that half precision would spoil.

    `carried` gives the output that feeds each input of the state.
    """
    needs = _needs(graph, carried)
    found = set(given)

    def is_float32(value: ir.Value) -> bool:
        producer = value.producer()
        return dtype(value) == F32 if producer is None else producer in found

    for node in graph:
        reads = any(map(is_float32, needs.read_by.get(node, ())))
        writes = any(value in needs.values for value in node.outputs)
        if node.op_type == "Cast" and _is_own_rounding(node):
            continue
        # An operator that rounds nothing gains nothing from float32 if its operands are half.
        if reads or (writes and not _rounds_nothing(node)):
            found.add(node)
    return found


def _is_own_rounding(cast: ir.Node) -> bool:
    """Whether the source itself rounds float32 to half precision here."""
    narrows = dtype(operands(cast)[0]) == F32 and dtype(cast.outputs[0]) == F16
    return narrows and not is_pinned(cast)


def _rounds_nothing(node: ir.Node) -> bool:
    has_fill = node.op_type == "Pad" and len(operands(node)) > 2
    return OPERATORS[node.op_type].exact and not has_fill


def _needs(graph: ir.Graph, carried: Mapping[ir.Value, ir.Value]) -> Needs:
    estimates = Estimates(graph)
    outputs = {value: _RETURNED for value in graph.outputs if dtype(value) == F32}
    needs = find_needs(graph, estimates, outputs)
    if not carried:
        return needs
    # The next call reads a state as this one does, and a counter or a running total has no bound.
    for old, new in carried.items():
        if dtype(new) == F32:
            outputs[new] |= needs.values.get(old, Use.NONE) | Use.DIGITS
    return find_needs(graph, estimates, outputs)
