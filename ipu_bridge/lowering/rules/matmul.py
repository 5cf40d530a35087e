"""Matrix products and determinants."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I64
from ipu_bridge.dialect.shapes import broadcast
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule

_GEMM_OF_ANY_RANK = 29  # the opset from which A need not be a matrix
_MAX_DETERMINANT_SIZE = 64  # the elimination is unrolled


@rule("MatMul")
def matmul(g: Context, a: ir.Value, b: ir.Value) -> ir.Value:
    """Multiply as ONNX does. The dialect's MatMul takes neither vectors nor empty operands."""
    left = g.unsqueeze(a, [0]) if rank(a) == 1 else a
    right = g.unsqueeze(b, [1]) if rank(b) == 1 else b
    rows, columns = dims(a)[-2:-1], dims(b)[-1:] if rank(b) > 1 else ()
    shape = [*broadcast(dims(a)[:-2], dims(b)[:-2]), *rows, *columns]
    if dims(left)[-1] == dims(right)[-2] == 0:
        return g.full(shape, 0, dtype(a))
    return g.reshape(g.op("MatMul", left, right), shape)


@rule("Gemm")
def gemm(
    g: Context,
    a: ir.Value,
    b: ir.Value,
    c: ir.Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> ir.Value:
    is_left_valid = rank(a) >= 1 if g.opset >= _GEMM_OF_ANY_RANK else rank(a) == 2
    if not is_left_valid or rank(b) != 2:
        raise Refusal(f"its operands have shapes {dims(a)} and {dims(b)}, but must be matrices")
    a = g.move_axis(a, -1, -2) if transA and rank(a) > 1 else a
    b = g.transpose(b, [1, 0]) if transB else b
    y = _scaled(g, matmul(g, a, b), alpha)
    return y if c is None or beta == 0 else g.add(y, _scaled(g, c, beta))


def _scaled(g: Context, x: ir.Value, factor: float) -> ir.Value:
    if dtype(x).kind in "iu" and not float(factor).is_integer():
        raise Unsupported(f"it scales integers by {factor}", "Cast its operands to float32.")
    return x if factor == 1 else g.mul(x, factor)


@rule("Det")
def determinant(g: Context, x: ir.Value) -> ir.Value:
    """Gaussian elimination with partial pivoting; each step drops a row and a column."""
    *batch, rows, size = dims(x)
    if rows != size or size > _MAX_DETERMINANT_SIZE:
        raise Unsupported(
            f"its matrices are {rows} by {size}, but must be square with at most "
            f"{_MAX_DETERMINANT_SIZE} rows"
        )
    if size == 0:
        return g.full(batch, 1, dtype(x))
    count = math.prod(batch)
    with g.full_precision():
        rest = g.cast(g.reshape(x, [count, size, size]), F32)
        product = g.const(1, F32)
        for n in range(size, 1, -1):
            column = g.op("Abs", g.slice(rest, {2: slice(1)}))
            best = g.op("ArgMax", column, axis=1, keepdims=1)
            chosen = g.op("Equal", best, np.arange(n, dtype=I64)[:, None])
            row = g.reduce("ReduceSum", g.where(chosen, rest, 0), [1], keepdims=True)
            swapped = g.slice(g.where(chosen, g.slice(rest, {1: slice(1)}), rest), {1: slice(1, n)})
            pivot, tail = g.split(row, [1, n - 1], 2)
            head, body = g.split(swapped, [1, n - 1], 2)
            multiples = g.div(head, g.where(g.op("Equal", pivot, 0), 1, pivot))
            rest = g.sub(body, g.mul(multiples, tail))
            product = g.mul(product, g.where(g.op("Equal", best, 0), pivot, g.op("Neg", pivot)))
        return g.cast(g.reshape(g.mul(product, rest), batch), dtype(x))
