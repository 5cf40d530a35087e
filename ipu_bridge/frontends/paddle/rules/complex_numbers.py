"""Making complex tensors, taking them apart, and their arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.complex_values import Complex, as_complex, complex_rule, part_dtype
from ipu_bridge.frontends.paddle.emitter import Emitter, Number, paddle_dtype
from ipu_bridge.frontends.paddle.full_precision import full_precision
from ipu_bridge.frontends.paddle.registry import RULES, legacy, rule
from ipu_bridge.frontends.paddle.rules import arithmetic, layout, products

Tensor = ir.Value | Complex


@rule("complex")
@complex_rule("complex")
def from_parts(g: Emitter, real: ir.Value, imag: ir.Value) -> Complex:
    return Complex(*layout.broadcast_together(g, [real, imag]))


@rule("as_complex")
@complex_rule("as_complex")
def from_last_axis(g: Emitter, x: ir.Value) -> Complex:
    return Complex(*(g.op("Gather", x, np.int64(index), axis=-1) for index in (0, 1)))


@rule("as_real")
@complex_rule("as_real")
def to_last_axis(g: Emitter, x: Tensor) -> ir.Value:
    z = as_complex(g, x)
    return g.op("Concat", g.unsqueeze(z.real, [-1]), g.unsqueeze(z.imag, [-1]), axis=-1)


@rule("real", "imag")
@complex_rule("real", "imag")
def part(g: Emitter, x: Tensor) -> ir.Value:
    z = as_complex(g, x)
    return g.op("Identity", z.real if g.operation.type == "real" else z.imag)


@complex_rule("conj")
def conjugate(g: Emitter, x: Tensor) -> Complex:
    z = as_complex(g, x)
    return Complex(z.real, g.op("Neg", z.imag))


@rule("angle")
@complex_rule("angle")
@full_precision
def angle(g: Emitter, x: Tensor) -> ir.Value:
    z = as_complex(g, x)
    return arithmetic.atan2(g, z.imag, z.real)


legacy("complex", "X Y")
legacy("as_complex as_real real imag angle")


def _squared_magnitude(g: Emitter, z: Complex) -> ir.Value:
    return g.op("Add", g.op("Mul", z.real, z.real), g.op("Mul", z.imag, z.imag))


@complex_rule("abs")
@full_precision
def magnitude(g: Emitter, x: Tensor) -> ir.Value:
    """The root is not taken of 0, where its gradient is infinite and Paddle's is 0."""
    square = _squared_magnitude(g, as_complex(g, x))
    is_zero = g.op("Equal", square, 0)
    return g.op("Where", is_zero, 0, g.op("Sqrt", g.op("Where", is_zero, 1, square)))


@complex_rule("add", "subtract")
def add_or_subtract(g: Emitter, x: Tensor, y: Tensor, *, axis: int = -1) -> Complex:
    a, b = as_complex(g, x), as_complex(g, y)
    real = arithmetic.binary(g, a.real, b.real, axis=axis)
    return Complex(real, arithmetic.binary(g, a.imag, b.imag, axis=axis))


def _product(
    g: Emitter, a: Tensor, b: Tensor, times: Callable[[ir.Value, ir.Value], ir.Value]
) -> Complex:
    x, y = as_complex(g, a), as_complex(g, b)
    real = g.op("Sub", times(x.real, y.real), times(x.imag, y.imag))
    return Complex(real, g.op("Add", times(x.real, y.imag), times(x.imag, y.real)))


@complex_rule("multiply")
def multiply(g: Emitter, x: Tensor, y: Tensor, *, axis: int = -1) -> Complex:
    if axis != -1:
        raise Refusal(f"axis={axis} is not supported on complex tensors")

    def times(a: ir.Value, b: ir.Value) -> ir.Value:
        return g.op("Mul", arithmetic.as_result(g, a), arithmetic.as_result(g, b))

    return _product(g, x, y, times)


@complex_rule("divide")
@full_precision
def divide(g: Emitter, x: Tensor, y: Tensor, *, axis: int = -1) -> Complex:
    """The divisor is scaled to about 1 first, so that its square stays in range."""
    z = as_complex(g, y)
    largest = g.op("Max", g.op("Abs", z.real), g.op("Abs", z.imag))
    unit = Complex(g.op("Div", z.real, largest), g.op("Div", z.imag, largest))
    divisor = g.op("Mul", _squared_magnitude(g, unit), largest)
    real, imag = g.op("Div", unit.real, divisor), g.op("Div", g.op("Neg", unit.imag), divisor)
    return multiply(g, x, Complex(real, imag), axis=axis)


@complex_rule("matmul", "bmm")
def matmul(
    g: Emitter, x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False
) -> Complex:
    def times(a: ir.Value, b: ir.Value) -> ir.Value:
        return products.matmul(g, a, b, transpose_x=transpose_x, transpose_y=transpose_y)

    return _product(g, x, y, times)


@complex_rule("scale")
def scale(
    g: Emitter, x: Tensor, factor: Number, *, bias: float = 0, bias_after_scale: bool = True
) -> Complex:
    z = as_complex(g, x)
    real = arithmetic.scale(g, z.real, factor, bias=bias, bias_after_scale=bias_after_scale)
    return Complex(real, arithmetic.scale(g, z.imag, factor))


@complex_rule("exp")
def exponential(g: Emitter, x: Tensor) -> Complex:
    z = as_complex(g, x)
    radius = g.op("Exp", z.real)
    return Complex(*(g.op("Mul", radius, g.op(wave, z.imag)) for wave in ("Cos", "Sin")))


@complex_rule("cast")
def cast(g: Emitter, x: Tensor, *, dtype: str | int) -> Tensor:
    """A cast to a real dtype drops the imaginary part."""
    z, element = as_complex(g, x), paddle_dtype(dtype)
    if element == BOOL:
        return g.op("Or", g.cast(z.real, BOOL), g.cast(z.imag, BOOL))
    real, imag = (g.cast(value, part_dtype(element)) for value in (z.real, z.imag))
    return Complex(real, imag) if element.kind == "c" else g.op("Identity", real)


@complex_rule("pad")
def pad(g: Emitter, x: Tensor, value: Number, *, paddings: Sequence[int]) -> Complex:
    z = as_complex(g, x)
    real = layout.pad(g, z.real, value, paddings=paddings)
    return Complex(real, layout.pad(g, z.imag, 0, paddings=paddings))


@complex_rule("shape", "shape64")
def shape(g: Emitter, x: Tensor) -> Any:
    return RULES[g.operation.type](g, as_complex(g, x).real)
