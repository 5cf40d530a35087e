"""The operators of the dialect, one record each, in a module for each family.

An operator is listed with the dtypes and attribute values on which PopART 3.4, ONNX opset 11 and
ONNX Runtime's kernels all agree. Forms that one of them refuses or miscomputes are left out:
there is no `auto_pad` or `ceil_mode`, no Slice step, no negative axis, and no Round.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64, Dims, DType
from ipu_bridge.dialect.operators import (
    control,
    elementwise,
    images,
    movement,
    norms,
    products,
    reductions,
)
from ipu_bridge.dialect.operators.record import (
    CONDITION,
    DATA,
    GRAPHCORE,
    INDICES,
    MIXED,
    STATIC_FLOATS,
    STATIC_INTS,
    STATISTIC,
    Family,
    Gradient,
    KernelKind,
    Numerics,
    Operator,
    Results,
)
from ipu_bridge.dialect.values import dtype
from ipu_bridge.errors import Refusal

__all__ = [
    "CONDITION",
    "CONVOLUTIONS",
    "DATA",
    "ELEMENTWISE",
    "GRAPHCORE",
    "INDICES",
    "IR_VERSION",
    "MATRIX_PRODUCTS",
    "MIXED",
    "MOVEMENT",
    "OPERATORS",
    "OPSET",
    "POSITION_OUTPUTS",
    "PRODUCTS",
    "RESERVED_NAME_PARTS",
    "SIDE_RESULTS",
    "STATIC_FLOATS",
    "STATIC_INTS",
    "STATISTIC",
    "Family",
    "Gradient",
    "KernelKind",
    "Numerics",
    "Operator",
    "Results",
    "infer",
    "operators_where",
    "operators_with",
]

OPSET = 11
IR_VERSION = 6
# PopART refuses a graph input or output whose name holds one of its own markers.
RESERVED_NAME_PARTS = ("___", "lossScaling_", "LossScalingRatio_", "PreviousLossScaling_")

OPERATORS: Mapping[str, Operator] = {
    **elementwise.OPERATORS,
    **movement.OPERATORS,
    **reductions.OPERATORS,
    **products.OPERATORS,
    **images.OPERATORS,
    **norms.OPERATORS,
    **control.OPERATORS,
}


def operators_where(condition: Callable[[Operator], object]) -> frozenset[str]:
    return frozenset(name for name, operator in OPERATORS.items() if condition(operator))


def operators_with(trait: Family | KernelKind | Gradient | Results | Numerics) -> frozenset[str]:
    if isinstance(trait, Numerics):
        return operators_where(lambda op: trait in op.numerics)
    return operators_where(lambda op: trait in (op.family, op.kernel, op.gradient, op.results))


ELEMENTWISE = operators_with(Family.ELEMENTWISE)
MOVEMENT = operators_with(Family.MOVEMENT)
MATRIX_PRODUCTS = operators_with(KernelKind.MATRIX_PRODUCT)
CONVOLUTIONS = operators_with(KernelKind.CONVOLUTION) | operators_with(
    KernelKind.TRANSPOSED_CONVOLUTION
)
PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS

# The result that holds positions. PopART gives int32 where ONNX says int64, and a Cast to int32
# after it suits both.
POSITION_OUTPUTS = {
    name: index
    for name, op in OPERATORS.items()
    for index, element in enumerate(op.result_dtypes)
    if element is I64
}
# The operators whose further results, other than positions, have a dtype of their own.
SIDE_RESULTS = operators_where(lambda op: len(op.result_dtypes) > 1).difference(POSITION_OUTPUTS)


def infer(
    op_type: str, inputs: Sequence[ir.Value | None], attrs: Mapping[str, Any]
) -> list[tuple[DType, Dims]]:
    """The dtype and shape of each result."""
    operator = OPERATORS[op_type]
    if operator.kernel is KernelKind.LOOP:
        shapes: Any = operator.shapes(*inputs, **attrs)
        return list(zip(map(dtype, attrs["body"].outputs[1:]), shapes, strict=True))
    elements = {dtype(v) for i, v in enumerate(inputs) if v and operator.role(i) == DATA}
    if len(elements) != 1:
        raise Refusal(f"its operands mix the dtypes {', '.join(sorted(map(str, elements)))}")
    element = ir.DataType(attrs["to"]).numpy() if op_type == "Cast" else elements.pop()
    found, declared = operator.shapes(*inputs, **attrs), operator.result_dtypes
    results = []
    for index, shape in enumerate(found if isinstance(found, list) else [found]):
        own = declared[index] if index < len(declared) else declared[-1]
        results.append((element if own is None else own, shape))
    return results
