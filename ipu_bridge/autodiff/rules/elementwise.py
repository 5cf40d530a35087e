"""Gradients of elementwise operators, at the result's shape; the caller undoes broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.registry import Forward, Gradients, gradient
from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.builder import Builder, Operand
from ipu_bridge.dialect.values import dtype, scalar


def _square(g: Builder, x: ir.Value) -> ir.Value:
    return g.mul(x, x)


def _over_root(g: Builder, numerator: float, x: ir.Value) -> ir.Value:
    return g.div(numerator, g.op("Sqrt", x))


def _above(g: Builder, a: Operand, b: Operand) -> ir.Value:
    return g.cast(g.op("Greater", a, b), F32)


def _gelu_erf(g: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    below = g.add(g.mul(g.op("Erf", g.mul(x, math.sqrt(0.5))), 0.5), 0.5)
    density = g.mul(g.op("Exp", g.mul(_square(g, x), -0.5)), 1 / math.sqrt(2 * math.pi))
    return g.add(below, g.mul(x, density))


def _gelu_tanh(g: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    scale, square = math.sqrt(2 / math.pi), _square(g, x)
    t = g.op("Tanh", g.mul(x, g.add(g.mul(square, 0.044715 * scale), scale)))
    inner = g.mul(x, g.add(g.mul(square, 3 * 0.044715 * scale), scale))
    return g.mul(g.add(g.add(t, 1), g.mul(g.sub(1, _square(g, t)), inner)), 0.5)


def _swish(g: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    gate = g.op("Sigmoid", x)
    return g.mul(gate, g.add(g.mul(x, g.sub(1, gate)), 1))


# dy/dx, computed from x and y. Using y where possible lets the forward pass overwrite x.
_SLOPES: dict[str, Any] = {
    "Abs": lambda g, x, y: g.op("Sign", x),
    "Acos": lambda g, x, y: _over_root(g, -1, g.sub(1, _square(g, x))),
    "Acosh": lambda g, x, y: _over_root(g, 1, g.sub(_square(g, x), 1)),
    "Asin": lambda g, x, y: _over_root(g, 1, g.sub(1, _square(g, x))),
    "Asinh": lambda g, x, y: _over_root(g, 1, g.add(_square(g, x), 1)),
    "Atan": lambda g, x, y: g.div(1, g.add(_square(g, x), 1)),
    "Atanh": lambda g, x, y: g.div(1, g.sub(1, _square(g, x))),
    "Cos": lambda g, x, y: g.op("Neg", g.op("Sin", x)),
    "Cosh": lambda g, x, y: g.op("Sinh", x),
    "Elu": lambda g, x, y, alpha=1.0: g.where(g.op("Greater", x, 0), 1, g.add(y, alpha)),
    "Erf": lambda g, x, y: g.mul(g.op("Exp", g.op("Neg", _square(g, x))), 2 / math.sqrt(math.pi)),
    "Exp": lambda g, x, y: y,
    "Expm1": lambda g, x, y: g.op("Exp", x),
    "Gelu": _gelu_tanh,
    "GeluErf": _gelu_erf,
    "HardSigmoid": lambda g, x, y, alpha=0.2, beta=0.5: g.mul(
        g.mul(_above(g, y, 0), _above(g, 1, y)), alpha
    ),
    "LeakyRelu": lambda g, x, y, alpha=0.01: g.add(g.mul(_above(g, 0, x), alpha - 1), 1),
    "Log": lambda g, x, y: g.op("Reciprocal", x),
    "Log1p": lambda g, x, y: g.div(1, g.add(x, 1)),
    "Reciprocal": lambda g, x, y: g.op("Neg", _square(g, y)),
    "Relu": lambda g, x, y: _above(g, y, 0),
    "Selu": lambda g, x, y, alpha=1.6732632, gamma=1.0507010: g.where(
        g.op("Greater", x, 0), gamma, g.add(y, alpha * gamma)
    ),
    "Sigmoid": lambda g, x, y: g.mul(y, g.sub(1, y)),
    "Sin": lambda g, x, y: g.op("Cos", x),
    "Sinh": lambda g, x, y: g.op("Cosh", x),
    "Softplus": lambda g, x, y: g.op("Sigmoid", x),
    "Softsign": lambda g, x, y: g.div(1, _square(g, g.add(g.op("Abs", x), 1))),
    "Sqrt": lambda g, x, y: g.div(0.5, y),
    "Swish": _swish,
    "Tan": lambda g, x, y: g.add(_square(g, y), 1),
    "Tanh": lambda g, x, y: g.sub(1, _square(g, y)),
    "ThresholdedRelu": lambda g, x, y, alpha=1.0: _above(g, x, alpha),
}


def _chain(slope: Callable[..., ir.Value]) -> Callable[..., Gradients]:
    def rule(g: Builder, n: Forward, **attrs: Any) -> Gradients:
        return g.mul(n.dy, slope(g, n.x, n.y, **attrs))

    return rule


for _op_type, _slope in _SLOPES.items():
    gradient(_op_type)(_chain(_slope))


@gradient("Cast", "Identity", fused=False)
def unchanged(g: Builder, n: Forward, to: int = 0) -> Gradients:
    return n.dy


@gradient("Neg", fused=False)
def negate(g: Builder, n: Forward) -> Gradients:
    return g.op("Neg", n.dy)


@gradient("Add", fused=False)
def add(g: Builder, n: Forward) -> Gradients:
    return n.dy, n.dy


@gradient("Sub", fused=False)
def subtract(g: Builder, n: Forward) -> Gradients:
    return n.dy, g.op("Neg", n.dy)


@gradient("Mul")
def multiply(g: Builder, n: Forward) -> Gradients:
    return g.mul(n.dy, n.inputs[1]), g.mul(n.dy, n.x)


@gradient("Div")
def divide(g: Builder, n: Forward) -> Gradients:
    dx = g.div(n.dy, n.inputs[1])
    return dx, g.op("Neg", g.mul(dx, n.y))


@gradient("Mod")
def modulo(g: Builder, n: Forward, fmod: int = 0) -> Gradients:
    return n.dy


@gradient("Pow")
def power(g: Builder, n: Forward) -> Gradients:
    x, exponent = n.inputs
    lowered = g.where(g.op("Equal", exponent, 0), 0, g.sub(exponent, 1))  # 0 * 0**-1 would be NaN
    slope = x if scalar(lowered) == 1 else g.op("Pow", x, lowered)
    logarithm = g.op("Log", g.where(g.op("Equal", x, 0), 1, x))
    return g.mul(n.dy, g.mul(slope, exponent)), g.mul(n.dy, g.mul(n.y, logarithm))


@gradient("Max", "Min")
def choose(g: Builder, n: Forward) -> Gradients:
    """On a tie, both operands get the whole gradient, as in PopART."""
    return [g.mul(n.dy, g.cast(g.op("Equal", operand, n.y), F32)) for operand in n.inputs]


@gradient("Clip")
def clip(g: Builder, n: Forward) -> Gradients:
    low, high = (*n.inputs[1:], None, None)[:2]
    inside = g.mul(_above(g, n.y, low or -np.inf), _above(g, high or np.inf, n.y))
    return g.mul(n.dy, inside)


@gradient("Where")
def where(g: Builder, n: Forward) -> Gradients:
    return None, g.where(n.x, n.dy, 0), g.where(n.x, 0, n.dy)


@gradient("Dropout")
def dropout(g: Builder, n: Forward, *, ratio: float) -> Gradients:
    return g.mul(n.dy, g.mul(g.cast(n.outputs[1], dtype(n.dy)), 1 / (1 - ratio)))
