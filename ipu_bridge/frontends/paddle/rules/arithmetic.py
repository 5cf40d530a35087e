"""Elementwise maths, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32, I32
from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Number
from ipu_bridge.frontends.paddle.registry import legacy, rule

_ANGLES = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh"
_UNARY = {
    n.lower(): n for n in f"Abs Ceil Erf Exp Floor Log Reciprocal Sign Sqrt {_ANGLES}".split()
}
_BINARY = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_BINARY |= {"maximum": "Max", "minimum": "Min", "elementwise_pow": "Pow"}
_COMPARISONS = {"equal": "Equal", "not_equal": "Equal", "less_than": "Less"}
_COMPARISONS |= {"less_equal": "LessOrEqual", "greater_than": "Greater"}
_COMPARISONS |= {"greater_equal": "GreaterOrEqual"}
_LOGIC = [f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")]


def as_result(g: Emitter, x: ir.Value) -> ir.Value:
    """In the result's dtype: Paddle promotes the integer operand of a real function."""
    declared = g.declared()
    return x if declared is None else g.cast(x, declared.dtype)


def _is_float(x: ir.Value) -> bool:
    return values.dtype(x).kind not in "biu"


@rule(*_UNARY)
def unary(g: Emitter, x: ir.Value) -> ir.Value:
    x, op_type = as_result(g, x), _UNARY[g.operation.type]
    return x if op_type in ("Ceil", "Floor") and not _is_float(x) else g.op(op_type, x)


_FORMULAS: dict[str, Callable[[Emitter, ir.Value], ir.Value]] = {
    "square": lambda g, x: g.op("Mul", x, x),
    "rsqrt": lambda g, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "log2": lambda g, x: g.op("Div", g.op("Log", x), math.log(2)),
    "log10": lambda g, x: g.op("Div", g.op("Log", x), math.log(10)),
    "log1p": lambda g, x: log1p(g, x),
    # 2t / (1 - t), with t = tanh(x / 2), is exact near 0, where exp(x) - 1 cancels.
    "expm1": lambda g, x: g.op(
        "Mul", g.op("Tanh", g.op("Mul", x, 0.5)), g.op("Add", g.op("Exp", x), 1)
    ),
    "trunc": lambda g, x: _truncated(g, x),
}


@rule(*_FORMULAS)
def formula(g: Emitter, x: ir.Value) -> ir.Value:
    return _FORMULAS[g.operation.type](g, as_result(g, x))


legacy(" ".join([*_UNARY, *_FORMULAS]))


def log1p(g: Emitter, x: ir.Value) -> ir.Value:
    """Near 0, where 1 + x would round x away, it is 2 atanh(x / (2 + x))."""
    near = g.op("Mul", g.op("Atanh", g.op("Div", x, g.op("Add", x, 2))), 2)
    return g.op("Where", g.op("Less", g.op("Abs", x), 0.5), near, g.op("Log", g.op("Add", x, 1)))


def _truncated(g: Emitter, x: ir.Value) -> ir.Value:
    return g.op("Mul", g.op("Sign", x), g.op("Floor", g.op("Abs", x))) if _is_float(x) else x


@rule("round", "rint")
def round_(g: Emitter, x: ir.Value, *, decimals: int = 0) -> ir.Value:
    if not _is_float(x):  # Paddle leaves integers be, even for negative decimals
        return x
    if not decimals:
        return g.op("Round", x)
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    return g.op(back, g.op("Round", g.op(there, x, 10 ** abs(decimals))), 10 ** abs(decimals))


legacy("round")


@rule("scale")
def scale(
    g: Emitter, x: ir.Value, factor: Number, *, bias: float = 0, bias_after_scale: bool = True
) -> ir.Value:
    element = values.dtype(x)
    if element == BOOL:
        scaled = scale(g, g.cast(x, F32), factor, bias=bias, bias_after_scale=bias_after_scale)
        return g.cast(scaled, BOOL)
    steps = [("Mul", g.scalar(factor, element), 1), ("Add", g.scalar(bias, element), 0)]
    for op_type, operand, neutral in steps if bias_after_scale else steps[::-1]:
        if values.scalar(operand) != neutral:
            x = g.op(op_type, x, operand)
    return x


legacy("scale", "X ScaleTensor|@scale")


@rule("increment")
def increment(g: Emitter, x: ir.Value, *, value: float = 1) -> ir.Value:
    return g.op("Add", x, value)


legacy("increment", step="value")


@rule("pow")
def power(g: Emitter, x: ir.Value, exponent: Number | None = None, *, y: float = 1) -> ir.Value:
    return g.op("Pow", x, g.scalar(y if exponent is None else exponent, values.dtype(x)))


legacy("pow", "X FactorTensor|@factor")


@rule("clip")
def clip(g: Emitter, x: ir.Value, low: Number, high: Number) -> ir.Value:
    def bound(given: Number) -> ir.Value:
        number = values.scalar(given) if isinstance(given, ir.Value) else given
        if number is not None and not _is_float(x):  # "no bound" is a huge float
            limits = np.iinfo(values.dtype(x))
            return g.const(int(min(max(number, limits.min), limits.max)), values.dtype(x))
        return g.scalar(given, values.dtype(x))

    return g.op("Clip", x, bound(low), bound(high))


legacy("clip", "X Min|@min Max|@max")


def _paired(g: Emitter, x: ir.Value, y: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
    """A legacy `axis` says where the operand of lower rank starts in the other."""
    if axis != -1 and rank(x) != rank(y):
        wide = max(rank(x), rank(y))
        x, y = (
            v if rank(v) == wide else g.unsqueeze(v, range(axis + rank(v) - wide, 0))
            for v in (x, y)
        )
    if values.dtype(x) == values.dtype(y):
        return x, y
    floats = [values.dtype(v) for v in (x, y) if _is_float(v)]
    shared = np.result_type(*floats or map(values.dtype, (x, y)))
    return g.cast(x, shared), g.cast(y, shared)


@rule(*_BINARY)
def binary(g: Emitter, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    op_type = _BINARY[g.operation.type]
    x, y = _paired(g, as_result(g, x), as_result(g, y), axis)
    if values.dtype(x) == BOOL:
        op_type = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And", "Sub": "Xor"}[op_type]
    return g.op(op_type, x, y)


@rule("remainder")
def remainder(g: Emitter, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    """It has the sign of the divisor."""
    x, y = _paired(g, x, y, axis)
    if not _is_float(x):
        return g.op("Mod", x, y)
    rest = g.op("Mod", x, y, fmod=1)
    opposed = g.op("Less", g.op("Mul", rest, g.op("Sign", y)), 0)
    return g.op("Where", opposed, g.op("Add", rest, y), rest)


@rule("floor_divide")
def floor_divide(g: Emitter, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    x, y = _paired(g, x, y, axis)
    quotient = g.op("Div", g.op("Sub", x, remainder(g, x, y)), y)
    return g.op("Round", quotient) if _is_float(x) else quotient


@rule("trunc_divide")
def trunc_divide(g: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    return _truncated(g, g.op("Div", *_paired(g, x, y, -1)))


@rule("fmax", "fmin")
def ignoring_nan(g: Emitter, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    x, y = _paired(g, x, y, axis)
    if _is_float(x):
        x, y = g.op("Where", g.op("IsNaN", x), y, x), g.op("Where", g.op("IsNaN", y), x, y)
    return g.op(g.operation.type[1:].title(), x, y)


for _old, _new in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "pow": "elementwise_pow",
    "mod": "remainder",
    "floordiv": "floor_divide",
    "fmax": "fmax",
    "fmin": "fmin",
}.items():
    legacy(f"elementwise_{_old}", "X Y", to=_new)


@rule("atan2")
def atan2(g: Emitter, y: ir.Value, x: ir.Value) -> ir.Value:
    y, x = as_result(g, y), as_result(g, x)
    ratio = g.op("Where", g.op("Equal", y, 0), y, g.op("Div", y, x))
    half_turn = g.op("Where", g.op("Less", y, 0), g.const(-math.pi, values.dtype(x)), math.pi)
    angle = g.op("Atan", ratio)
    return g.op("Where", g.op("Less", x, 0), g.op("Add", angle, half_turn), angle)


legacy("atan2", "X1 X2")


@rule("copysign")
def copy_sign(g: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    x, y = g.op("Abs", as_result(g, x)), y if _is_float(y) else g.cast(y, F32)
    negative = g.op("Less", g.op("Add", y, g.op("Reciprocal", y)), 0)  # true of -0.0 too
    return g.op("Where", negative, g.op("Neg", x), x)


@rule("heaviside")
def heaviside(g: Emitter, x: ir.Value, at_zero: ir.Value, *, axis: int = -1) -> ir.Value:
    x, at_zero = _paired(g, x, at_zero, axis)
    return g.op("Where", g.op("Equal", x, 0), at_zero, as_result(g, g.op("Greater", x, 0)))


legacy("elementwise_heaviside", "X Y", to="heaviside")


@rule("bitwise_left_shift", "bitwise_right_shift")
def shift(g: Emitter, x: ir.Value, by: ir.Value, *, is_arithmetic: bool = True) -> ir.Value:
    """ONNX shifts only unsigned integers, so this multiplies or divides."""
    element, bits = values.dtype(x), values.constant(by)
    most = min(np.iinfo(element).max.bit_length(), 31) - 1
    is_left = g.operation.type == "bitwise_left_shift"
    if bits is None or ((bits < 0) | (bits > most)).any() or not (is_left or is_arithmetic):
        raise Refusal(
            f"only arithmetic shifts by a constant from 0 to {most} are supported",
            "Multiply or divide by a power of two.",
        )
    factor = g.const(1 << bits.astype(int), element)
    return g.op("Mul", x, factor) if is_left else floor_divide(g, x, factor)


@rule("lerp")
def lerp(g: Emitter, x: ir.Value, y: ir.Value, weight: ir.Value) -> ir.Value:
    return g.op("Add", x, g.op("Mul", weight, g.op("Sub", y, x)))


legacy("lerp", "X Y Weight")


@rule("add_n")
def add_all(g: Emitter, terms: Sequence[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(g.op, "Add"), terms)


legacy("sum", "X*", to="add_n")


@rule(*_COMPARISONS)
def compare(g: Emitter, x: ir.Value, y: ir.Value, *, axis: int = -1) -> ir.Value:
    x, y = (g.cast(v, I32) if values.dtype(v) == BOOL else v for v in _paired(g, x, y, axis))
    result = g.op(_COMPARISONS[g.operation.type], x, y)
    return g.op("Not", result) if g.operation.type == "not_equal" else result


def _everywhere(g: Emitter, truth: ir.Value) -> ir.Value:
    exceptions = g.op("ReduceSum", g.cast(g.op("Not", truth), I32), keepdims=0)
    return g.with_declared_rank(g.op("Equal", exceptions, 0))


@rule("isclose", "allclose")
def close(
    g: Emitter, x: ir.Value, y: ir.Value, rtol: Number | str, atol: Number | str, *, equal_nan: bool
) -> ir.Value:
    x, y = (v if _is_float(v) else g.cast(v, F32) for v in (x, y))
    relative, absolute = (
        g.scalar(float(given) if isinstance(given, str) else given, values.dtype(x))
        for given in (rtol, atol)
    )
    error = g.op("Abs", g.op("Sub", x, y))
    allowed = g.op("Add", g.op("Mul", g.op("Abs", y), relative), absolute)
    near = g.op("Or", g.op("Equal", x, y), g.op("LessOrEqual", error, allowed))
    if equal_nan:
        near = g.op("Or", near, g.op("And", g.op("IsNaN", x), g.op("IsNaN", y)))
    return near if g.operation.type == "isclose" else _everywhere(g, near)


@rule("equal_all")
def equal_all(g: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    if rank(x) != rank(y):
        return g.with_declared_rank(g.const(False))
    shapes = g.op("Shape", x), g.op("Shape", y)
    if rank(x):  # cut to the common part, since shapes that differ may not broadcast
        x, y = (g.op("Slice", v, [0] * rank(x), g.op("Min", *shapes)) for v in (x, y))
    same = _everywhere(g, g.op("Equal", x, y))
    return g.op("And", same, _everywhere(g, g.op("Equal", *shapes)))


legacy("isclose allclose", "Input Other Rtol|@rtol Atol|@atol")
legacy("equal_all", "X Y")


@rule(*_LOGIC, "logical_not", "bitwise_not")
def logic(g: Emitter, *operands: ir.Value) -> ir.Value:
    kind, name = g.operation.type.title().split("_")
    if kind == "Bitwise" and values.dtype(operands[0]) != BOOL:
        return g.op(kind + name, *operands)
    return g.op(name, *(g.cast(x, BOOL) for x in operands))


legacy(" ".join([*_COMPARISONS, *_LOGIC]), "X Y")
legacy("logical_not bitwise_not")


@rule("isnan", "isinf", "isfinite")
def classify(g: Emitter, x: ir.Value) -> ir.Value:
    x = x if _is_float(x) else g.cast(x, F32)
    if g.operation.type == "isfinite":
        return g.op("Less", g.op("Abs", x), math.inf)
    return g.op("IsNaN" if g.operation.type == "isnan" else "IsInf", x)


for _name in ("isnan", "isinf", "isfinite"):
    legacy(f"{_name}_v2", to=_name)


@rule("where")
def where(g: Emitter, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    if values.dtype(x) == BOOL:  # ONNX Runtime has no such Where
        return g.cast(where(g, condition, g.cast(x, I32), g.cast(y, I32)), BOOL)
    return g.op("Where", g.cast(condition, BOOL), x, y)


legacy("where", "Condition X Y")


@rule("masked_fill")
def masked_fill(g: Emitter, x: ir.Value, mask: ir.Value, value: ir.Value) -> ir.Value:
    return where(g, mask, as_result(g, value), x)
