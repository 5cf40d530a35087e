"""Small codes packed into words. ONNX's function bodies need 64 bits for a uint32 word."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, U8, Array
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.idioms.integers import split_low
from ipu_bridge.lowering.registry import Context, rule


@rule("Pack")
def pack(
    g: Context,
    x: ir.Value,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
    output_type: int = ir.DataType.UINT8,
) -> ir.Value:
    radix, size, width = _grouping(bits, radix, group_size)
    word = ir.DataType(output_type).numpy()
    groups = _numbers(g, g.cast(g.move_axis(x, axis, -1), I32), radix, size)
    words = _numbers(g, digits(g, groups, 2, width), 2, 8 * word.itemsize)
    return g.move_axis(g.cast(words, word), -1, axis)


@rule("Unpack")
def unpack(
    g: Context,
    x: ir.Value,
    count: ir.Value,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
) -> ir.Value:
    radix, size, width = _grouping(bits, radix, group_size)
    length, word_bits = g.number(count, "count"), 8 * dtype(x).itemsize
    words = g.cast(g.move_axis(x, axis, -1), I32)
    *batch, given = dims(words)
    used = -(-length // size) * width
    if length < 0 or given != -(-used // word_bits):
        raise Refusal(f"{given} words of {word_bits} bits are not what {length} codes take")
    if word_bits == 32:  # halves, so that the highest bit is not read as a sign
        high, low = split_low(g, g.unsqueeze(words, [-1]), 2**16)
        halves = g.concat([low, g.op("Mod", high, 2**16, fmod=0)], -1)
        words, word_bits = g.reshape(halves, [*batch, 2 * given]), 16
    groups = _numbers(g, g.slice(digits(g, words, 2, word_bits), {-1: slice(used)}), 2, width)
    codes = g.slice(digits(g, groups, radix, size), {-1: slice(length)})
    return g.move_axis(g.cast(codes, U8), -1, axis)


def digits(g: Builder, x: ir.Value, base: int, count: int) -> ir.Value:
    """Each natural number along the last axis becomes `count` digits, the lowest first."""
    places = g.op("Mod", g.div(g.unsqueeze(x, [-1]), _powers(base, count)), base, fmod=0)
    return g.reshape(places, [*dims(x)[:-1], dims(x)[-1] * count])


def _numbers(g: Builder, x: ir.Value, base: int, count: int) -> ir.Value:
    """The reverse of `digits`. The last number is filled up with zeros."""
    *batch, length = dims(x)
    whole = -(-length // count)
    if 0 in dims(x):
        return g.full([*batch, whole], 0, I32)
    padded = g.concat([x, g.full([*batch, whole * count - length], 0, I32)], -1)
    terms = g.mul(g.reshape(padded, [*batch, whole, count]), _powers(base, count))
    return g.reduce("ReduceSum", terms, [-1])


def _powers(base: int, count: int) -> Array:
    """Powers of `base` as int32, where 2**31 wraps to the number with the same bits."""
    return (base ** np.arange(count)).astype(I32)


def _grouping(bits: int, radix: int, size: int) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits of a group."""
    if 1 <= bits <= 8 and not (radix or size):
        return 2**bits, 1, bits
    if bits or not 2 <= radix <= 256 or size < 1:
        raise Refusal("it needs bits from 1 to 8, or else a radix from 2 to 256 and a group_size")
    if size > 31 or radix**size > 2**31:
        raise Unsupported(
            f"a group of {size} codes in base {radix} does not fit the device's int32"
        )
    return radix, size, (radix**size - 1).bit_length()
