"""Matrix products, and the recurrent layers that are built from them."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    Dims,
)
from ipu_bridge.dialect.operators import axis_rules
from ipu_bridge.dialect.operators.record import (
    FLAG,
    FLOATS,
    SAME_IN_ONNX,
    Family,
    Gradient,
    KernelKind,
    Numerics,
    Operator,
    Results,
    ShapeRule,
)
from ipu_bridge.dialect.shapes import (
    broadcast,
    need,
)
from ipu_bridge.dialect.values import dims


def _matmul_shape(a: ir.Value, b: ir.Value) -> Dims:
    left, right = dims(a), dims(b)
    fits = min(len(left), len(right)) >= 2 and left[-1] == right[-2]
    need(fits, f"matrices of shapes {left} and {right} cannot be multiplied")
    return (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])


def _gemm_shape(a: ir.Value, b: ir.Value, bias: ir.Value | None = None, *, transB: int = 0) -> Dims:
    left, right = dims(a), dims(b)[::-1] if transB else dims(b)
    fits = len(left) == len(right) == 2 and left[1] == right[0]
    need(fits, f"matrices of shapes {left} and {right} cannot be multiplied")
    shape = (left[0], right[1])
    if bias:
        need(broadcast(shape, dims(bias)) == shape, f"the bias {dims(bias)} does not fit {shape}")
    return shape


def _recurrent_shapes(gates: int, states: int) -> ShapeRule:
    def shapes(x: ir.Value, *rest: ir.Value | None, hidden_size: int, **_: int) -> list[Dims]:
        steps, batch, features = dims(x)
        rows, state = gates * hidden_size, (1, batch, hidden_size)
        wanted = [(1, rows, features), (1, rows, hidden_size), (1, 2 * rows), None, state, state]
        for value, shape in zip(rest, wanted, strict=False):
            if value:
                need(dims(value) == shape, f"an operand has shape {dims(value)}, not {shape}")
        return [(steps, *state)] + [state] * states

    return shapes


_product = functools.partial(
    Operator,
    domain="",
    dtypes=FLOATS,
    may_be_empty=(),
    restrictions=None,
    result_dtypes=(None,),
    standard=SAME_IN_ONNX,
    family=Family.LAYER,
    gradient=Gradient.RULE,
    results=Results.MAY_OVERFLOW,
    numerics=Numerics.NONE,
    carries_infinity=False,
    in_place=False,
    pure=True,
)
_matrix_product = functools.partial(
    _product, kernel=KernelKind.MATRIX_PRODUCT, axes=axis_rules.multiplied
)
# Forward only, with the default activations. Operand 4, sequence_lens, stays omitted.
_recurrent = functools.partial(
    _product, numpy=None, kernel=KernelKind.RECURRENT, axes=axis_rules.recurrent
)

OPERATORS = {
    "MatMul": _matrix_product(
        roles="dd", optional=0, attributes={}, shapes=_matmul_shape, numpy=np.matmul
    ),
    "Gemm": _matrix_product(
        roles="ddd", optional=1, attributes={"transB": FLAG}, shapes=_gemm_shape, numpy=None
    ),
    "LSTM": _recurrent(
        roles="ddddidd",
        optional=4,
        attributes={"hidden_size": int},
        shapes=_recurrent_shapes(gates=4, states=2),
    ),
    "GRU": _recurrent(
        roles="ddddid",
        optional=3,
        attributes={"hidden_size": int, "linear_before_reset": FLAG},
        shapes=_recurrent_shapes(gates=3, states=1),
    ),
    "RNN": _recurrent(
        roles="ddddid",
        optional=3,
        attributes={"hidden_size": int},
        shapes=_recurrent_shapes(gates=1, states=1),
    ),
}
