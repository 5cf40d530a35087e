"""Elementwise mathematics."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, F64
from ipu_bridge.dialect.operators import MOVEMENT
from ipu_bridge.dialect.values import constant, dtype, operands, scalar
from ipu_bridge.errors import Unsupported
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.softmax import spelled_out_log_softmax


@rule("Abs", "Neg", "Sign", "Ceil", "Floor", "Reciprocal", "Sqrt", "Exp", "Log", "Erf")
@rule("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
@rule("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")
def unary(g: Context, x: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, x)


@rule("Add", "Mul", "Div")
def binary(g: Context, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, a, b)


@rule("Sub")
def subtract(g: Context, a: ir.Value, b: ir.Value) -> ir.Value:
    return spelled_out_log_softmax(g, a, b) or g.sub(a, b)


@rule("Round")
def round_(g: Context, x: ir.Value) -> ir.Value:
    return g.op("NearbyInt", x)


@rule("Max", "Min")
def extreme(g: Context, *terms: ir.Value) -> ir.Value:
    return functools.reduce(functools.partial(g.op, g.node.op_type), terms)


@rule("Sum")
def sum_(g: Context, *terms: ir.Value) -> ir.Value:
    return functools.reduce(g.add, terms)


@rule("Mean")
def mean(g: Context, *terms: ir.Value) -> ir.Value:
    return g.div(sum_(g, *terms), len(terms)) if len(terms) > 1 else terms[0]


@rule("Pow")
def power(g: Context, base: ir.Value, exponent: ir.Value) -> ir.Value:
    element = dtype(base)
    known = constant(exponent)
    if known is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            fits = np.array_equal(known.astype(element), known)
    else:
        fits = dtype(exponent) == element
    if fits or element == F32 or "f" not in (element.kind, dtype(exponent).kind):
        return g.op("Pow", base, g.cast(exponent, element))
    if element == F16:
        return g.cast(g.op("Pow", g.cast(base, F32), g.cast(exponent, F32)), F16)
    with g.full_precision():
        return g.cast(g.op("Pow", g.cast(base, F64), g.cast(exponent, F64)), element)


@rule("Mod")
def modulo(g: Context, a: ir.Value, b: ir.Value, *, fmod: int = 0) -> ir.Value:
    if fmod or dtype(a).kind != "f":
        return g.op("Mod", a, b, fmod=fmod)
    # Opset 11 has only the truncating remainder for floats.
    rest = g.op("Mod", a, b, fmod=1)
    opposed = g.op("Less", g.mul(g.op("Sign", rest), g.op("Sign", b)), 0)
    return g.where(opposed, g.add(rest, b), rest)


@rule("Clip")
def clip(
    g: Context,
    x: ir.Value,
    min: ir.Value | float | None = None,
    max: ir.Value | float | None = None,
) -> ir.Value:
    """The bounds are attributes before opset 11."""
    low, high = (_bound(g, x, given) for given in (min, max))
    floor = -np.inf if low is None else scalar(low)
    ceiling = np.inf if high is None else scalar(high)
    is_static = floor is not None and ceiling is not None and floor <= ceiling
    if is_static and dtype(x) in (F16, F32) and (low or high):
        return g.op("Clip", x, floor if low else None, ceiling if high else None)
    x = g.op("Max", x, low) if low else x
    return g.op("Min", x, high) if high else x


def _bound(g: Context, x: ir.Value, given: ir.Value | float | None) -> ir.Value | None:
    if isinstance(given, ir.Value):
        return g.reshape(given, ())
    with np.errstate(over="ignore"):
        return None if given is None else g.const(given, dtype(x))


@rule("Log1p")
def log1p(g: Context, x: ir.Value) -> ir.Value:
    if dtype(x) == F64 and _is_input(x):
        raise Unsupported(
            "its float64 input reaches the device as float32, where a value just above -1 "
            "becomes -1 and gives infinity",
            "Cast its operand to float32 in the model if that is close enough.",
        )
    return g.op("Log1p", x)


def _is_input(x: ir.Value) -> bool:
    """Whether a value is a model input, or a rearrangement of one."""
    while (node := x.producer()) is not None and node.op_type in MOVEMENT:
        x = operands(node)[0]
    return x.is_graph_input()


@rule("Expm1")
def expm1(g: Context, x: ir.Value) -> ir.Value:
    return g.op("Expm1", x)
