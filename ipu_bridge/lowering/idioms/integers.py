"""Exact int32 arithmetic, from the few operators that PopART has for it.

Every result wraps around as 32-bit hardware would, so the same code serves for uint32's bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I32, DType
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, dtype, rank, scalar

_LOWEST = -(2**31)
_EXACT_TERMS = 256  # this many products of two bytes add up to less than 2**24


def wrap(g: Builder, x: ir.Value, element: DType) -> ir.Value:
    """Wrap into the range of an 8- or 16-bit type, since Cast is undefined outside it."""
    lowest, span = np.iinfo(element).min, 2 ** (8 * element.itemsize)
    if not lowest:
        return g.op("Mod", x, span, fmod=0)
    return g.add(g.op("Mod", g.sub(x, lowest), span, fmod=0), lowest)


def flip_sign_bit(g: Builder, x: ir.Value) -> ir.Value:
    """Map the order of uint32 onto that of int32, or back."""
    return g.add(x, _LOWEST)


def maximum(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.where(g.op("Less", a, b), b, a)


def minimum(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.where(g.op("Less", a, b), a, b)


def split_low(g: Builder, x: ir.Value, base: int) -> tuple[ir.Value, ir.Value]:
    """The quotient, rounded down, and the remainder."""
    low = g.op("Mod", x, base, fmod=0)
    return g.div(g.sub(x, low), base), low


def unsigned_quotient(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Divide uint32 bits with int32 operators.

    Half the dividend fits int32, and twice its quotient is at most 1 below the true one.
    """
    half, _ = split_low(g, a, 2)
    half = g.where(g.op("Less", a, 0), flip_sign_bit(g, half), half)
    estimate = g.where(g.op("Less", b, 0), 0, g.mul(g.div(half, b), 2))
    rest = g.sub(a, g.mul(estimate, b))
    is_done = g.op("Less", flip_sign_bit(g, rest), flip_sign_bit(g, b))
    return g.where(is_done, estimate, g.add(estimate, 1))


def power(g: Builder, base: ir.Value, exponent: ir.Value, *, signed: bool = True) -> ir.Value:
    """Raise to a power by repeated squaring. A negative exponent truncates the reciprocal."""
    known = constant(exponent)
    is_natural = known is not None and known.min() >= 0
    bits = int(known.max()).bit_length() if known is not None and is_natural else 32
    factors, square, remaining = [], base, exponent
    for bit in range(max(bits, 1)):
        square = g.mul(square, square) if bit else base
        remaining, digit = split_low(g, remaining, 2)
        if scalar(digit) == 1 and rank(digit) <= rank(base):
            factors.append(square)
        elif scalar(digit) != 0 or bits == 0:
            factors.append(g.where(g.op("Equal", digit, 1), square, 1))
    result = functools.reduce(g.mul, factors)
    if is_natural or not signed:
        return result
    is_unit = g.op("Equal", g.op("Abs", base), 1)
    return g.where(g.op("Or", is_unit, g.op("Greater", exponent, -1)), result, 0)


def matmul(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Multiply int32 matrices byte by byte, so that float32 holds each partial sum exactly."""
    inner = dims(a)[-1]
    chunks = -(-inner // _EXACT_TERMS)
    length = -(-inner // chunks)

    def chunked(x: ir.Value, axis: int) -> ir.Value:
        before, after = dims(x)[:axis], dims(x)[axis + 1 :]
        zeros = g.full((*before, chunks * length - inner, *after), 0, F32)
        padded = g.concat([g.cast(x, F32), zeros], axis)
        return g.move_axis(g.reshape(padded, (*before, chunks, length, *after)), axis, -3)

    left = [chunked(byte, rank(a) - 1) for byte in _bytes(g, a)]
    right = [chunked(byte, rank(b) - 2) for byte in _bytes(g, b)]
    terms = []
    for i, x in enumerate(left):
        for j, y in enumerate(right[: 4 - i]):
            partial = g.cast(g.op("MatMul", x, y), I32)
            terms.append(g.mul(partial, 256 ** (i + j)) if i + j else partial)
    by_chunk = functools.reduce(g.add, terms)
    result = total(g, "Add", by_chunk, [rank(by_chunk) - 3])
    return g.reshape(result, (*dims(result)[:-3], *dims(result)[-2:]))


def total(g: Builder, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The sum (Add) or product (Mul) over axes, which stay with size 1, by repeated halving."""
    for axis in axes:
        while (length := dims(x)[axis]) > 1:
            first, second, odd = g.split(x, [length // 2, length // 2, length % 2], axis)
            x = g.concat([g.op(op_type, first, second), odd], axis)
    return x


def _bytes(g: Builder, x: ir.Value) -> list[ir.Value]:
    """Split into as few base-256 digits as needed, the lowest first. The last is signed."""
    known, producer = constant(x), x.producer()
    count = 4
    if known is not None:
        count = -(-max(int(known.max()), -int(known.min()), 1).bit_length() // 8)
    elif producer is not None and producer.op_type == "Cast" and (source := producer.inputs[0]):
        count = 4 if dtype(source).kind == "f" else min(4, dtype(source).itemsize)
    digits = []
    for _ in range(count - 1):
        x, low = split_low(g, x, 256)
        digits.append(low)
    return [*digits, x]


def running(
    g: Builder, op_type: str, x: ir.Value, axis: int, *, exclusive: int = 0, reverse: int = 0
) -> ir.Value:
    """Running sums (Add) or products (Mul) of any dtype, in log2(length) steps."""
    length = dims(x)[axis]

    def delayed(terms: ir.Value, steps: int) -> ir.Value:
        shape = (*dims(x)[:axis], steps, *dims(x)[axis + 1 :])
        neutral = g.full(shape, int(op_type == "Mul"), dtype(x))
        if reverse:
            return g.concat([g.slice(terms, {axis: slice(steps, None)}), neutral], axis)
        return g.concat([neutral, g.slice(terms, {axis: slice(length - steps)})], axis)

    if length == 0:
        return x
    result = delayed(x, 1) if exclusive else x
    for level in range((length - 1).bit_length()):
        result = g.op(op_type, result, delayed(result, 2**level))
    return result
