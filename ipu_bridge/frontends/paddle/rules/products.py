"""Matrix and tensor products."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect.values import dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule


def _swapped(g: Emitter, x: ir.Value, wanted: bool) -> ir.Value:
    return g.transpose(x, [*range(rank(x) - 2), -1, -2]) if wanted and rank(x) > 1 else x


@rule("matmul", "bmm", "mv")
def matmul(
    g: Emitter,
    x: ir.Value,
    y: ir.Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> ir.Value:
    product = g.op("MatMul", _swapped(g, x, transpose_x), _swapped(g, y, transpose_y))
    return g.with_declared_rank(product if alpha == 1 else g.op("Mul", product, alpha))


legacy("matmul_v2", "X Y", to="matmul", trans_x="transpose_x", trans_y="transpose_y")
legacy("matmul", "X Y", transpose_X="transpose_x", transpose_Y="transpose_y")
legacy("bmm", "X Y")
legacy("mv", "X Vec")


@rule("linear_v2")
def linear(
    g: Emitter, x: ir.Value, weight: ir.Value, bias: ir.Value, *, transpose_weight: bool = False
) -> ir.Value:
    return g.op("Add", g.op("MatMul", x, _swapped(g, weight, transpose_weight)), bias)


@rule("matmul_with_flatten")
def flattened_matmul(
    g: Emitter, x: ir.Value, y: ir.Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> ir.Value:
    left, right = g.op("Flatten", x, axis=x_num_col_dims), g.op("Flatten", y, axis=y_num_col_dims)
    shape = g.sizes(x)[:x_num_col_dims] + g.sizes(y)[y_num_col_dims:]
    return g.reshape(g.op("MatMul", left, right), shape)


# The dropped attributes belong to oneDNN's int8 kernel.
legacy("mul", "X Y", to="matmul_with_flatten", scale_x=None, scale_y=None, scale_out=None)


@rule("addmm", "baddbmm")
def add_product(
    g: Emitter, bias: ir.Value, x: ir.Value, y: ir.Value, *, beta: float, alpha: float
) -> ir.Value:
    return g.op("Add", g.op("Mul", g.op("MatMul", x, y), alpha), g.op("Mul", bias, beta))


@rule("dot")
def dot(g: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    total = g.op("ReduceSum", g.op("Mul", x, y), [-1], keepdims=0)
    declared = g.declared()  # older releases keep the axis
    return g.unsqueeze(total, [-1]) if declared and len(declared.shape) == rank(x) else total


@rule("einsum")
def einsum(g: Emitter, operands: Sequence[ir.Value], *, equation: str) -> ir.Value:
    return g.with_declared_rank(g.op("Einsum", *operands, equation=equation))


@rule("bilinear")
def bilinear(
    g: Emitter, x: ir.Value, y: ir.Value, weight: ir.Value, bias: ir.Value | None
) -> ir.Value:
    product = g.op("Einsum", x, weight, y, equation="bi,oij,bj->bo")
    return product if bias is None else g.op("Add", product, bias)


@rule("cross")
def cross(g: Emitter, x: ir.Value, y: ir.Value, *, axis: int) -> ir.Value:
    if axis >= rank(x):  # the default: the first axis of three elements
        operand = g.declared_operand()
        axis = list(operand.shape if operand else x.shape or ()).index(3)
    x1, x2, y1, y2 = (
        g.op("Gather", v, order, axis=axis) for v in (x, y) for order in ([1, 2, 0], [2, 0, 1])
    )
    return g.op("Sub", g.op("Mul", x1, y2), g.op("Mul", x2, y1))


@rule("multi_dot")
def chain(g: Emitter, factors: Sequence[ir.Value]) -> ir.Value:
    return g.with_declared_rank(functools.reduce(functools.partial(g.op, "MatMul"), factors))


@rule("matrix_power")
def matrix_power(g: Emitter, x: ir.Value, *, n: int) -> ir.Value:
    if n < 0:
        raise Refusal("a negative power needs the matrix's inverse", "Invert it on the host.")
    if n == 0:
        line = g.range(g.size(x, -1))
        identity = g.cast(g.op("Equal", g.unsqueeze(line, [1]), line), dtype(x))
        return g.op("Expand", identity, g.op("Shape", x))
    y = x
    for bit in f"{n:b}"[1:]:
        y = g.op("MatMul", y, y)
        y = g.op("MatMul", y, x) if bit == "1" else y
    return y


@rule("kron")
def kronecker(g: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    wide = max(rank(x), rank(y))
    outer, inner = (g.vector([*[1] * (wide - rank(v)), *g.sizes(v)]) for v in (x, y))
    left = g.unsqueeze(g.reshape(x, outer), range(1, 2 * wide, 2))
    right = g.unsqueeze(g.reshape(y, inner), range(0, 2 * wide, 2))
    return g.reshape(g.op("Mul", left, right), g.op("Mul", outer, inner))


legacy("multi_dot", "X*")
legacy("matrix_power")
legacy("kron", "X Y")
legacy("addmm", "Input X Y", Alpha="alpha", Beta="beta")
legacy("dot", "X Y")
legacy("einsum", "Operands*")
legacy("bilinear_tensor_product", "X Y Weight Bias", to="bilinear")
legacy("cross", "X Y", dim="axis")
