"""Bring every product with one matrix to one form: Reshape, Gemm(x, weight, bias?), Reshape."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import (
    attributes,
    dims,
    dtype,
    is_constant,
    layout,
    operands,
    rank,
    same_constant,
    scalar,
)
from ipu_bridge.lowering.passes.fusion.matching import (
    inherit_origins,
    made_by,
    operand_orders,
    producer_behind_reshape,
    single_use_producer,
)

# For each transposed constant, the one value that all its readers get instead.
_Untransposed = dict[ir.Value, ir.Value]
# A factor moves before the product only if it is between this and 1. Otherwise the scaled operand
# could leave its dtype's range where the source's values do not.
_SMALLEST_GAIN = 2.0**-6


def fuse_linear(graph: ir.Graph) -> None:
    rewrite(graph, functools.partial(_fuse, {}))


def _fuse(untransposed: _Untransposed, g: Builder, node: ir.Node) -> ir.Value | None:
    if node.op_type == "MatMul":
        return _as_gemm(g, node, untransposed)
    if node.op_type == "Add":
        for product, bias in operand_orders(node):
            if (fused := _with_bias(g, node, product, bias)) is not None:
                return fused
    return None


def _as_gemm(g: Builder, node: ir.Node, untransposed: _Untransposed) -> ir.Value | None:
    x, weight = operands(node)
    if rank(weight) != 2 or dtype(x).kind != "f" or 0 in dims(x):
        return None
    transpose = made_by(weight, "Transpose")
    nodes, right = [node], weight
    if transpose is not None and list(attributes(transpose)["perm"]) == [1, 0]:
        nodes, right = [node, transpose], operands(transpose)[0]
    elif _lies_transposed(weight):
        if weight not in untransposed:
            transposed = g.op("Transpose", weight, perm=[1, 0])
            untransposed[weight] = same_constant(transposed, weight.name)
        right = untransposed[weight]
    inherit_origins(g, nodes, "Gemm")
    rows = g.reshape(x, [-1, dims(x)[-1]])
    y = g.op("Gemm", rows, right, transB=int(right is not weight))
    return g.reshape(y, dims(node.outputs[0]))


def _lies_transposed(matrix: ir.Value) -> bool:
    """Whether it is a constant whose columns, and not its rows, are dense in memory."""
    place, (rows, columns), step = layout(matrix), dims(matrix), dtype(matrix).itemsize
    return place is not None and min(rows, columns) > 1 and place.strides == (step, rows * step)


def _with_bias(g: Builder, root: ir.Node, product: ir.Value, bias: ir.Value) -> ir.Value | None:
    """Move an added bias into the Gemm that computes `product`."""
    if bias is product:
        return None
    scaling, unscaled, factor = _scaling(product)
    nodes = producer_behind_reshape(unscaled, "Gemm")
    if not nodes or len(operands(nodes[0])) == 3:
        return None
    (x, weight), matrix = operands(nodes[0]), dims(nodes[0].outputs[0])
    if math.prod(dims(root.outputs[0])) != math.prod(matrix):
        return None
    size = math.prod(dims(bias))
    per_column = size == 1 or (size,) == dims(bias)[-1:] == dims(product)[-1:] == matrix[1:]
    if not per_column and not dims(root.outputs[0]) == dims(product) == matrix:
        return None
    if scaling and per_column and is_constant(weight) and is_constant(bias):
        return None  # `fold_into_weights` takes both steps, at no cost at run time
    inherit_origins(g, [*nodes, *scaling, root])
    if factor is not None:
        x = g.op(scaling[0].op_type, x, g.reshape(factor, []))
    bias = g.reshape(bias, [size]) if per_column else bias
    y = g.op("Gemm", x, weight, bias, **attributes(nodes[0]))
    return g.reshape(y, dims(root.outputs[0]))


def _scaling(value: ir.Value) -> tuple[list[ir.Node], ir.Value, ir.Value | None]:
    """Match a value that is scaled by a number, as ([node], its operand, the number).

    Without a match, the result is ([], value, None).
    """
    node = single_use_producer(value, "Mul", "Div")
    if node is not None:
        for x, factor in operand_orders(node):
            number = abs(scalar(factor) or math.nan)
            if _SMALLEST_GAIN <= (number if node.op_type == "Mul" else 1 / number) <= 1:
                return [node], x, factor
    return [], value, None
