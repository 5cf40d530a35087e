"""Operators that combine elements along axes that the node names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    F32,
    I64,
    Array,
    Dims,
    DType,
)
from ipu_bridge.dialect.operators import axis_rules
from ipu_bridge.dialect.operators.record import (
    FLAG,
    FLOATS,
    GRAPHCORE,
    NUMBERS,
    SAME_IN_ONNX,
    Family,
    Gradient,
    KernelKind,
    Numerics,
    Operator,
    Results,
)
from ipu_bridge.dialect.shapes import (
    need,
    need_axes,
    scatter_shape,
    static_numbers,
    with_axis,
)
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dims, rank


def _reduce_shape(x: ir.Value, *, axes: Sequence[int], keepdims: int) -> Dims:
    need(axes, "a reduction must list its axes")
    need_axes(x, *axes)
    kept = (1 if axis in axes else size for axis, size in enumerate(dims(x)))
    return tuple(size for axis, size in enumerate(kept) if keepdims or axis not in axes)


def _position_shape(x: ir.Value, *, axis: int, keepdims: int) -> Dims | list[Dims]:
    return _reduce_shape(x, axes=[axis], keepdims=keepdims)


def _top_k_shape(x: ir.Value, k: ir.Value, *, axis: int, largest: int = 1) -> list[Dims]:
    need_axes(x, axis)
    (count,) = static_numbers(k)
    need(0 <= count <= dims(x)[axis], f"k = {count} does not fit axis {axis} of {dims(x)}")
    return [with_axis(dims(x), axis, count)] * 2


def _sort_shape(x: ir.Value, *, axis: int, descending: int, stable: int) -> list[Dims]:
    need_axes(x, axis)
    return [dims(x)] * 2


def _sort(
    out: StandardGraph, shape: Dims, x: str, *, axis: int, descending: int, stable: int
) -> list[str]:
    return out.multi("TopK", 2, x, out.ints([shape[axis]]), axis=axis, largest=descending)


def _cumulative_sum_shape(x: ir.Value, axis: ir.Value, **_: int) -> Dims:
    need_axes(x, *static_numbers(axis))
    return dims(x)


def _softmax_shape(x: ir.Value, *, axis: int) -> Dims:
    need(axis == rank(x) - 1 >= 0, "opset 11 flattens the axes after `axis`; it must be the last")
    return dims(x)


def _scatter_reduce_shape(
    updates: ir.Value, indices: ir.Value, x: ir.Value, *, axis: int, axis_size: int, reduction: str
) -> Dims | list[Dims]:
    need(dims(x)[axis] == axis_size, f"axis_size {axis_size} does not fit the shape {dims(x)}")
    return scatter_shape(x, indices, updates, axis=axis)


def _scatter_reduce(
    out: StandardGraph, _: Dims, updates: str, indices: str, x: str, **attrs: Any
) -> str:
    reduction = attrs["reduction"].replace("sum", "add")
    return out.op("ScatterElements", x, indices, updates, axis=attrs["axis"], reduction=reduction)


_reduction = functools.partial(
    Operator, optional=0, may_be_empty=(), restrictions=None, family=Family.REDUCTION, pure=True
)


def _reduce(
    dtypes: frozenset[DType], results: Results, numerics: Numerics, function: Callable[..., Array]
) -> Operator:
    return _reduction(
        domain="",
        dtypes=dtypes,
        roles="d",
        attributes={"axes": list, "keepdims": FLAG},
        shapes=_reduce_shape,
        result_dtypes=(None,),
        standard=SAME_IN_ONNX,
        numpy=lambda x, axes, keepdims: function(x, tuple(axes), keepdims=bool(keepdims)),
        kernel=KernelKind.REDUCTION,
        axes=axis_rules.reduced,
        gradient=Gradient.RULE,
        results=results,
        numerics=numerics,
        carries_infinity=True,
        in_place=False,
    )


def _softmax(results: Results) -> Operator:
    return _reduction(
        domain="",
        dtypes=FLOATS,
        roles="d",
        attributes={"axis": int},
        shapes=_softmax_shape,
        result_dtypes=(None,),
        standard=SAME_IN_ONNX,
        numpy=None,
        kernel=KernelKind.SOFTMAX,
        axes=axis_rules.along_axis,
        gradient=Gradient.RULE,
        results=results,
        numerics=Numerics.NONE,
        carries_infinity=results is not Results.BOUNDED,
        in_place=True,
    )


_POSITION = _reduction(
    domain="",
    dtypes=NUMBERS,
    roles="d",
    attributes={"axis": int, "keepdims": FLAG},
    shapes=_position_shape,
    result_dtypes=(I64,),
    standard=SAME_IN_ONNX,
    numpy=None,
    kernel=KernelKind.REDUCTION,
    axes=axis_rules.along_axis,
    gradient=Gradient.NONE,
    results=Results.EXACT,
    numerics=Numerics.ORDERS | Numerics.COMPARES,
    carries_infinity=False,
    in_place=False,
)
_SUM = Numerics.SUMS | Numerics.KEEPS_MAGNITUDE
_EXTREME = Numerics.ORDERS | Numerics.KEEPS_MAGNITUDE

OPERATORS = {
    "ReduceSum": _reduce(NUMBERS, Results.MAY_OVERFLOW, _SUM, np.sum),
    "ReduceMean": _reduce(FLOATS, Results.NO_OVERFLOW, _SUM, np.mean),
    "ReduceProd": _reduce(NUMBERS, Results.MAY_OVERFLOW, Numerics.KEEPS_MAGNITUDE, np.prod),
    "ReduceMax": _reduce(NUMBERS, Results.EXACT, _EXTREME, np.max),
    "ReduceMin": _reduce(NUMBERS, Results.EXACT, _EXTREME, np.min),
    "ArgMax": _POSITION,
    "ArgMin": _POSITION,
    "Softmax": _softmax(Results.BOUNDED),
    "LogSoftmax": _softmax(Results.MAY_OVERFLOW),
    # On the device, equal elements come in any order.
    "TopK": _reduction(
        domain="",
        dtypes=NUMBERS,
        roles="ds",
        attributes={"axis": int, "largest": FLAG},
        shapes=_top_k_shape,
        result_dtypes=(None, I64),
        standard=SAME_IN_ONNX,
        numpy=None,
        kernel=KernelKind.SORT,
        axes=axis_rules.along_axis,
        gradient=Gradient.RULE,
        results=Results.EXACT,
        numerics=Numerics.ORDERS | Numerics.COMPARES | Numerics.KEEPS_MAGNITUDE,
        carries_infinity=True,
        in_place=False,
    ),
    # Equal elements keep their order, as ONNX's TopK promises.
    "Sort": _reduction(
        domain=GRAPHCORE,
        dtypes=NUMBERS,
        roles="d",
        attributes={"axis": int, "descending": FLAG, "stable": (1,)},
        shapes=_sort_shape,
        result_dtypes=(None, I64),
        standard=_sort,
        numpy=None,
        kernel=KernelKind.SORT,
        axes=axis_rules.along_axis,
        gradient=Gradient.RULE,
        results=Results.EXACT,
        numerics=Numerics.ORDERS | Numerics.COMPARES | Numerics.KEEPS_MAGNITUDE,
        carries_infinity=True,
        in_place=False,
    ),
    "CumSum": _reduction(
        domain="",
        dtypes=frozenset({F32}),
        roles="ds",
        attributes={"exclusive": FLAG, "reverse": FLAG},
        shapes=_cumulative_sum_shape,
        result_dtypes=(None,),
        standard=SAME_IN_ONNX,
        numpy=None,
        kernel=KernelKind.SCAN,
        axes=axis_rules.accumulated,
        gradient=Gradient.RULE,
        results=Results.MAY_OVERFLOW,
        numerics=Numerics.SUMS | Numerics.KEEPS_MAGNITUDE,
        carries_infinity=True,
        in_place=False,
    ),
    # Operands: updates, indices of the same shape, and the tensor that they are reduced into.
    "ScatterReduce": _reduction(
        domain=GRAPHCORE,
        dtypes=NUMBERS,
        roles="did",
        attributes={"axis": int, "axis_size": int, "reduction": ("sum", "mul", "max", "min")},
        shapes=_scatter_reduce_shape,
        result_dtypes=(None,),
        standard=_scatter_reduce,
        numpy=None,
        kernel=KernelKind.SCATTER,
        axes=axis_rules.scattered,
        gradient=Gradient.RULE,
        results=Results.MAY_OVERFLOW,
        numerics=Numerics.KEEPS_MAGNITUDE,
        carries_infinity=False,
        in_place=False,
    ),
}
