"""Write a rotary embedding as `x * cos + swapped(x) * sin`, with the signs in the table of sines.

That is four kernels. Preparing the tables takes up to three more, which every rotation shares.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, dims, dtype, operands, rank
from ipu_bridge.lowering.passes.fusion.matching import (
    inherit_origins,
    made_by,
    operand_orders,
    single_use_producer,
)


def shorten_rotations(graph: ir.Graph) -> None:
    shared = {value for node in graph for value in operands(node) if _is_shared(value)}

    def shortened(g: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type == "Mul":
            return _without_negation(g, node, shared)
        return _from_halves(g, node) if _joins_two_along_last_axis(node) else None

    rewrite(graph, shortened)


def _is_shared(table: ir.Value) -> bool:
    """Whether changing a table costs less than it saves."""
    return table.const_value is not None or len(table.uses()) > 1


def _joins_two_along_last_axis(node: ir.Node) -> bool:
    y = node.outputs[0]
    is_pair = node.op_type == "Concat" and len(node.inputs) == 2 and dtype(y).kind == "f"
    return is_pair and attributes(node)["axis"] == rank(y) - 1


def _without_negation(g: Builder, node: ir.Node, shared: set[ir.Value]) -> ir.Value | None:
    """Match `concat(-b, a) * sin`."""
    for turned, sin in operand_orders(node):
        concat = single_use_producer(turned, "Concat")
        if concat is None or not _joins_two_along_last_axis(concat) or sin not in shared:
            continue
        negated, a = operands(concat)
        negation = single_use_producer(negated, "Neg")
        if negation is None or dims(sin)[-1:] != dims(turned)[-1:]:
            continue
        signs = np.repeat(np.array([-1, 1], dtype(sin)), [dims(negated)[-1], dims(a)[-1]])
        signed = g.mul(sin, signs)
        inherit_origins(g, [node, concat, negation])
        return g.mul(g.concat([operands(negation)[0], a], -1), signed)
    return None


def _from_halves(g: Builder, node: ir.Node) -> ir.Value | None:
    """Match `concat(a * cos - b * sin, a * sin + b * cos)`, for the two halves of a Split."""
    first, second = operands(node)
    real, imaginary = single_use_producer(first, "Sub"), single_use_producer(second, "Add")
    if real is None or imaginary is None:
        return None
    terms = (*operands(real), *operands(imaginary))
    products = [product for term in terms if (product := single_use_producer(term, "Mul"))]
    if len(products) != 4:
        return None
    added = {frozenset(operands(product)) for product in products[2:]}
    for a, cos in operand_orders(products[0]):
        for b, sin in operand_orders(products[1]):
            split = made_by(a, "Split")
            if split is None or tuple(split.outputs) != (a, b):
                continue
            (x,) = operands(split)
            fits = dims(x) == dims(node.outputs[0]) and dims(a) == dims(b) == dims(first)
            fits = fits and dims(cos)[-1:] == dims(sin)[-1:] == dims(a)[-1:]
            if fits and added == {frozenset((a, sin)), frozenset((b, cos))}:
                cosines, sines = g.concat([cos, cos], -1), g.concat([g.op("Neg", sin), sin], -1)
                inherit_origins(g, [node, real, imaginary, *products])
                return g.add(g.mul(x, cosines), g.mul(g.concat([b, a], -1), sines))
    return None
