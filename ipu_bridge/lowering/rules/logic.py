"""Comparisons, selection, and operators on truth values and bits."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, I32
from ipu_bridge.dialect.values import constant, dims, dtype
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule


@rule("Equal", "Less", "Greater", "And", "Or", "Not", "IsNaN")
@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def direct(g: Context, *operands: ir.Value) -> ir.Value:
    return g.op(g.node.op_type, *operands)


@rule("LessOrEqual", "GreaterOrEqual")
def or_equal(g: Context, a: ir.Value, b: ir.Value) -> ir.Value:
    if g.node.op_type == "GreaterOrEqual":
        a, b = b, a
    if dtype(a).kind == "f":  # a NaN is neither greater, less nor equal
        return g.op("Or", g.op("Less", a, b), g.op("Equal", a, b))
    return g.op("Not", g.op("Greater", a, b))


@rule("Xor")
def xor(g: Context, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.op("Not", g.op("Equal", a, b))


@rule("Where")
def where(g: Context, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.where(condition, a, b)


@rule("IsInf")
def is_inf(
    g: Context, x: ir.Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> ir.Value:
    if not (detect_negative or detect_positive):
        return g.full(dims(x), False, BOOL)
    infinite = g.op("IsInf", x)
    if detect_negative and detect_positive:
        return infinite
    return g.op("And", infinite, g.op("Less" if detect_negative else "Greater", x, 0))


@rule("BitShift")
def bit_shift(g: Context, x: ir.Value, count: ir.Value, *, direction: str) -> ir.Value:
    """A count that is negative, or the width or more, shifts every bit out."""
    if direction not in ("LEFT", "RIGHT"):
        raise Refusal(f"its direction {direction!r} is neither LEFT nor RIGHT")
    element = dtype(x)
    is_folded = constant(x) is not None and constant(count) is not None
    width = 8 * (element.itemsize if is_folded else min(element.itemsize, 4))
    is_signed = element.kind == "i"
    if is_signed:
        count = g.where(g.op("Less", count, 0), width, count)
    position = g.cast(g.op("Min", count, width), I32)

    def by_count(entries: list[int]) -> ir.Value:
        return g.gather(g.const(np.array(entries, element)), position, 0)

    powers = [2**bit for bit in range(width - 1 if is_signed else width)]
    if direction == "LEFT":
        sign_bit = [-(2 ** (width - 1))] if is_signed else []
        return g.mul(x, by_count([*powers, *sign_bit, 0]))
    beyond = width + 1 - len(powers)

    def shifted(natural: ir.Value) -> ir.Value:
        quotient = g.div(natural, by_count(powers + [1] * beyond))
        return g.mul(quotient, by_count([1] * len(powers) + [0] * beyond))

    if not is_signed:
        return shifted(x)
    # Division truncates where a shift floors, so a negative number is shifted as its complement.
    negative = g.op("Less", x, 0)
    result = shifted(g.where(negative, g.sub(-1, x), x))
    return g.where(negative, g.sub(-1, result), result)
