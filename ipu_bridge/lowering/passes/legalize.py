"""Rewrite nodes whose dtype their operator does not take.

Half precision detours through float32. Every other integer type detours through int32, and what
int32 lacks is spelled out in `integers`. Integer results are exact, wrap-around included.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F16, F32, HALF_MAX, I32, U32, DType
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import (
    CONVOLUTIONS,
    DATA,
    OPERATORS,
    Family,
    Numerics,
    operators_where,
    operators_with,
)
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, operands, rank, scalar
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.idioms import integers

_Inputs = Sequence[Any]  # values, or None where omitted
_Attributes = Mapping[str, Any]
_Results = Sequence[ir.Value]

# These see the order of their operands; the others treat uint32 and int32 bits alike.
_ORDERING = operators_with(Numerics.ORDERS)
_TOTALS = {"ReduceSum": "Add", "ReduceProd": "Mul"}
_SELECTING_POOLS = operators_where(lambda op: op.family is Family.LAYER and op.exact)


def legalize(graph: ir.Graph) -> None:
    rewrite(graph, _legalize_node)


def _legalize_node(g: Builder, node: ir.Node) -> _Results | None:
    op_type, inputs, attrs = node.op_type, node.inputs, attributes(node)
    if op_type == "Cast":  # it takes any dtype, even the int64 indices of ArgMax
        return None
    element = _data_dtype(op_type, inputs)
    if op_type == "Pad" and element != F32 and len(operands(node)) == 3:
        return _pad_with_value(g, inputs, attrs)
    if op_type in _TOTALS and element.kind in "iu" and (op_type, element) != ("ReduceSum", I32):
        # ONNX Runtime's integer reductions saturate; its Add and Mul wrap around.
        total = integers.total(g, _TOTALS[op_type], g.cast(operands(node)[0], I32), attrs["axes"])
        total = integers.wrap(g, total, element) if element.itemsize < 4 else total
        return [g.reshape(g.cast(total, element), dims(node.outputs[0]))]
    is_linear_half = op_type == "Resize" and element == F16 and attrs.get("mode") == "linear"
    if element in OPERATORS[op_type].dtypes and not is_linear_half:
        return None
    return _detour(g, op_type, inputs, attrs)


def _data_dtype(op_type: str, inputs: _Inputs) -> DType:
    return dtype(inputs[OPERATORS[op_type].roles.index(DATA)])


def _emit(g: Builder, op_type: str, inputs: _Inputs, attrs: _Attributes) -> _Results:
    if _data_dtype(op_type, inputs) in OPERATORS[op_type].dtypes:
        return g.multi(op_type, *inputs, **attrs)
    return _detour(g, op_type, inputs, attrs)


def _detour(g: Builder, op_type: str, inputs: _Inputs, attrs: _Attributes) -> _Results:
    """Compute an operator in a dtype that PopART takes for it."""
    element = _data_dtype(op_type, inputs)
    if op_type == "Clip":
        return [_clip(g, *inputs)]
    if element == F16:
        return _through(g, F32, op_type, inputs, attrs)
    if element.kind not in "biu" or element.itemsize > 4:
        raise Refusal(f"PopART has no {op_type} for {element}")
    if element == I32:
        return _int32(g, op_type, inputs, attrs)
    if element == U32:
        return _uint32(g, op_type, inputs, attrs)
    if element == BOOL and op_type == "Where":
        condition, a, b = inputs
        otherwise = g.op("And", g.op("Not", condition), b)
        return [g.op("Or", g.op("And", condition, a), otherwise)]
    if op_type in _SELECTING_POOLS or op_type == "Resize":
        return _through(g, F32, op_type, inputs, attrs)
    if element == BOOL or (OPERATORS[op_type].exact and op_type not in ("Abs", "Neg")):
        return _through(g, I32, op_type, inputs, attrs)
    return _through(g, I32, op_type, inputs, attrs, after=lambda y: integers.wrap(g, y, element))


def _through(
    g: Builder,
    carrier: DType,
    op_type: str,
    inputs: _Inputs,
    attrs: _Attributes,
    before: Callable[[ir.Value], ir.Value] = lambda x: x,
    after: Callable[[ir.Value], ir.Value] = lambda y: y,
) -> _Results:
    """Compute in the dtype `carrier` and cast back. Boolean and index results are not cast."""
    element, role = _data_dtype(op_type, inputs), OPERATORS[op_type].role
    carried = [
        before(g.cast(x, carrier)) if x and role(i) == DATA else x for i, x in enumerate(inputs)
    ]
    results = _emit(g, op_type, carried, attrs)
    return [g.cast(after(y), element) if dtype(y) == carrier else y for y in results]


def _int32(g: Builder, op_type: str, inputs: _Inputs, attrs: _Attributes) -> _Results:
    x = inputs[0]
    match op_type:
        case "Ceil" | "Floor" | "NearbyInt":
            return [x]
        case "Max":
            return [integers.maximum(g, *inputs)]
        case "Min":
            return [integers.minimum(g, *inputs)]
        case "Relu":
            return [integers.maximum(g, x, g.const(0, I32))]
        case "Pow":
            return [integers.power(g, *inputs)]
        case "CumSum":
            return [integers.running(g, "Add", x, int(scalar(inputs[1]) or 0), **attrs)]
        case "MatMul":
            return [integers.matmul(g, *inputs)]
        case "Gemm":
            right = g.transpose(inputs[1], (1, 0)) if attrs.get("transB") else inputs[1]
            product = integers.matmul(g, x, right)
            return [g.add(product, inputs[2]) if any(inputs[2:]) else product]
        case "Resize" if attrs.get("mode") != "linear":
            # Nearest resizing only moves values, and float32 holds each 16-bit half exactly.
            high, low = (
                _through(g, F32, op_type, [half, *inputs[1:]], attrs)[0]
                for half in integers.split_low(g, x, 2**16)
            )
            return [g.add(g.mul(high, 2**16), low)]
    if op_type in _SELECTING_POOLS | CONVOLUTIONS | {"ReduceMean"}:
        raise Refusal(
            f"PopART has no {op_type} for integers, and float32 would not be exact",
            "Cast its operands to float32 in the model if that is close enough.",
        )
    return _through(g, F32, op_type, inputs, attrs)  # a function of real numbers, truncated


def _uint32(g: Builder, op_type: str, inputs: _Inputs, attrs: _Attributes) -> _Results:
    def flipped(x: ir.Value) -> ir.Value:
        return integers.flip_sign_bit(g, x)

    if op_type in ("Abs", "Relu"):
        return inputs
    if op_type == "Sign":
        return [g.cast(g.cast(inputs[0], BOOL), U32)]
    if op_type in ("Div", "Mod", "Pow"):
        a, b = (g.cast(x, I32) for x in inputs)
        if op_type == "Pow":
            return [g.cast(integers.power(g, a, b, signed=False), U32)]
        quotient = integers.unsigned_quotient(g, a, b)
        return [g.cast(quotient if op_type == "Div" else g.sub(a, g.mul(quotient, b)), U32)]
    if op_type in _ORDERING or attrs.get("reduction") in ("max", "min"):
        return _through(g, I32, op_type, inputs, attrs, flipped, flipped)
    is_real = op_type == "Erf" or (op_type == "Resize" and attrs.get("mode") == "linear")
    return _through(g, F32 if is_real else I32, op_type, inputs, attrs)


def _clip(
    g: Builder, x: ir.Value, low: ir.Value | None = None, high: ir.Value | None = None
) -> ir.Value:
    for op_type, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            (x,) = _emit(g, op_type, [x, _fitted(g, bound, dtype(x))], {})
    return x


def _fitted(g: Builder, number: ir.Value, element: DType) -> ir.Value:
    """A float32 constant as the nearest finite value of `element`. Infinities stay."""
    value = scalar(number) or 0
    if element == F16:
        return g.const(np.clip(value, -HALF_MAX, HALF_MAX) if np.isfinite(value) else value, F16)
    if element == BOOL:
        return g.const(value, BOOL)
    return g.const(int(min(max(value, np.iinfo(element).min), np.iinfo(element).max)), element)


def _pad_with_value(g: Builder, inputs: _Inputs, attrs: _Attributes) -> _Results:
    """Pad by concatenation, for data other than float32.

    ONNX needs the pad value in the dtype of the data and PopART needs it in float32, so no Pad with
    a value suits both.
    """
    x, pads, value = inputs
    if scalar(value) == 0 or attrs.get("mode", "constant") != "constant":
        return _emit(g, "Pad", [x, pads], attrs)
    fill = _fitted(g, value, dtype(x))
    for axis, widths in enumerate(np.asarray(constant(pads)).reshape(2, rank(x)).T.tolist()):
        before, after = (g.expand(fill, (*dims(x)[:axis], n, *dims(x)[axis + 1 :])) for n in widths)
        x = g.concat([before, x, after], axis)
    return [x]
