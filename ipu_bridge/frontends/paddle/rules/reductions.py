"""Reductions and vector norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32, I64
from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints, paddle_dtype
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.arithmetic import as_result

_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd"}
_REDUCTIONS |= {"max": "ReduceMax", "min": "ReduceMin", "amax": "ReduceMax", "amin": "ReduceMin"}
_REDUCTIONS |= {"any": "ReduceMax", "all": "ReduceMin", "logsumexp": "ReduceLogSumExp"}
_REDUCTIONS |= {"frobenius_norm": "ReduceL2", "mean_all": "ReduceMean"}


def _reduced(g: Emitter, op_type: str, x: ir.Value, axes: Sequence[int], keep: bool) -> ir.Value:
    """No axes means all."""
    return g.op(op_type, x, list(axes) or None, keepdims=int(keep))


@rule(*_REDUCTIONS)
def reduce(
    g: Emitter,
    x: ir.Value,
    axes: Ints | None = None,
    *,
    axis: Ints = (),
    keepdim: bool = False,
    keep_dim: bool = False,
    reduce_all: bool = False,
    dtype: str | int | None = None,
) -> ir.Value:
    chosen = [] if reduce_all or not rank(x) else g.ints(axis if axes is None else axes, "axis")
    x = as_result(g, x if dtype in (None, -1) else g.cast(x, paddle_dtype(dtype)))
    x = g.cast(x, I32) if values.dtype(x) == BOOL else x
    y = _reduced(g, _REDUCTIONS[g.operation.type], x, chosen, keepdim or keep_dim)
    return g.with_declared_rank(as_result(g, y))


for _name in ("sum", "mean", "prod", "max", "min", "amax", "amin", "any", "all"):
    legacy(f"reduce_{_name}", "X @dim", to=_name, in_dtype=None, out_dtype="dtype")
legacy("frobenius_norm", "X @dim", in_dtype=None, out_dtype="dtype")
legacy("logsumexp")
legacy("mean", to="mean_all")


@rule("var", "std")
def variance(
    g: Emitter,
    x: ir.Value,
    *,
    axis: Sequence[int],
    keepdim: bool,
    unbiased: bool = True,
    correction: float = 1,
) -> ir.Value:
    centred = g.op("Sub", x, _reduced(g, "ReduceMean", x, axis, True))
    total = _reduced(g, "ReduceSumSquare", centred, axis, keepdim)
    count = g.cast(g.op("Div", g.op("Size", x), g.op("Size", total)), values.dtype(x))
    y = g.op("Div", total, g.op("Max", g.op("Sub", count, correction), 0))
    return y if g.operation.type == "var" else g.op("Sqrt", y)


@rule("p_norm")
def p_norm(
    g: Emitter,
    x: ir.Value,
    *,
    porder: float,
    axis: int,
    keepdim: bool,
    asvector: bool = False,
    epsilon: float = 0.0,  # only its gradient uses it
) -> ir.Value:
    def over(op_type: str, terms: ir.Value) -> ir.Value:
        return _reduced(g, op_type, terms, [] if asvector else [axis], keepdim)

    if porder in (1, 2):
        y = over(f"ReduceL{porder:g}", x)
    elif math.isinf(porder):
        y = over("ReduceMax" if porder > 0 else "ReduceMin", g.op("Abs", x))
    elif porder == 0:
        y = over("ReduceSum", g.cast(g.cast(x, BOOL), values.dtype(x)))
    else:
        y = g.op("Pow", over("ReduceSum", g.op("Pow", g.op("Abs", x), porder)), 1 / porder)
    return g.with_declared_rank(y)


@rule("dist")
def distance(g: Emitter, x: ir.Value, y: ir.Value, *, p: float) -> ir.Value:
    return p_norm(g, g.op("Sub", x, y), porder=p, axis=0, keepdim=False, asvector=True)


@rule("renorm")
def renorm(g: Emitter, x: ir.Value, *, p: float, axis: int, max_norm: float) -> ir.Value:
    others = [other for other in range(rank(x)) if other != axis % rank(x)]
    powers = g.op("Pow", g.op("Abs", x), p)
    norm = g.op("Pow", g.op("ReduceSum", powers, others) if others else powers, 1 / p)
    return g.op(
        "Mul", x, g.op("Where", g.op("Greater", norm, max_norm), g.op("Div", max_norm, norm), 1)
    )


legacy("p_norm renorm")
legacy("dist", "X Y")


@rule("argmax", "argmin")
def position(
    g: Emitter,
    x: ir.Value,
    axis: Ints,
    *,
    keepdims: bool = False,
    flatten: bool = False,
    dtype: str | int | None = None,
) -> ir.Value:
    op_type = "ArgMax" if g.operation.type == "argmax" else "ArgMin"
    if flatten or not rank(x):
        y = g.reshape(g.op(op_type, g.reshape(x, [-1])), [1] * rank(x) * keepdims)
    else:
        y = g.op(op_type, x, axis=g.ints(axis, "axis")[0], keepdims=int(keepdims))
    return g.with_declared_rank(g.cast(y, paddle_dtype(dtype, I64)))


legacy("arg_max", "X @axis", to="argmax")
legacy("arg_min", "X @axis", to="argmin")
