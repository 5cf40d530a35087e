"""Weights of a few bits, with a scale for each block. They are expanded on the device."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, U8
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.dialect.builder import wrap_axis
from ipu_bridge.dialect.values import constant, dims, dtype, is_constant, new_absent, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.idioms.small_weights import with_folding_barrier
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.bit_packing import digits
from ipu_bridge.lowering.rules.indexing import take
from ipu_bridge.lowering.rules.matmul import matmul
from ipu_bridge.lowering.rules.microsoft.domain import DOMAIN, refuse_if_used
from ipu_bridge.lowering.rules.quantization import dequantize, dequantized


@rule("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    g: Context,
    a: ir.Value,
    packed: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    g_idx: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # permits rounding the input, which is never done here
    weight_prepacked: int = 0,
) -> ir.Value:
    refuse_if_used(g_idx=g_idx, weight_prepacked=weight_prepacked)
    _need_layout(bits, block_size)
    blocks = -(-K // block_size)
    packed = _rows(g, packed, "weights", N, blocks * block_size * bits // 8)
    scales = _rows(g, scales, "scales", N, blocks)
    if zeros is None:
        zeros = g.const(2 ** (bits - 1), I32)
    elif dtype(zeros) == U8:
        zeros = _rows(g, zeros, "zero points", N, -(-blocks * bits // 8))
        zeros = _unpacked_weight(g, zeros, bits, blocks)
    else:
        zeros = _rows(g, zeros, "zero points", N, blocks)
    levels = _unpacked_weight(g, packed, bits, blocks * block_size)
    weights = g.cast(dequantized(g, levels, scales, zeros, 1, block_size, bits), dtype(scales))
    y = matmul(g, a, g.transpose(g.slice(weights, {1: slice(K)}), [1, 0]))
    return y if bias is None else g.add(y, bias)


@rule("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    g: Context,
    table: ir.Value,
    indices: ir.Value,
    scales: ir.Value,
    zeros: ir.Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> ir.Value:
    """Only the rows that are taken are expanded, unless the blocks lie across rows."""
    _need_layout(bits, block_size)
    gather_axis, axis = wrap_axis(gather_axis, rank(table)), wrap_axis(quantize_axis, rank(table))
    is_packed = dtype(table) == U8
    if is_packed and (gather_axis != 0 or axis != rank(table) - 1 or axis == 0):
        raise Unsupported("its bytes must be gathered on the first axis and quantised on the last")
    if not is_packed:
        if dtype(table).name not in ("int4", "uint4"):
            raise Unsupported(f"its data is {dtype(table)}, not int4, uint4 or uint8")
        # A later pass moves the lookup to the levels.
        real = dequantize(g, table, scales, zeros, axis=axis, block_size=block_size)
        return take(g, real, indices, gather_axis)

    def taken(x: ir.Value) -> ir.Value:
        return take(g, with_folding_barrier(g, x), indices, gather_axis)

    levels, scales, zeros = taken(table), taken(scales), zeros and taken(zeros)
    levels = _unpacked(g, levels, bits, dims(levels)[-1] * 8 // bits)
    middle = g.const(2 ** (bits - 1), I32)
    zeros = _unpacked(g, zeros, bits, dims(scales)[-1]) if zeros else middle
    axis += rank(indices) - 1
    return dequantize(g, levels, scales, zeros, axis=axis, block_size=block_size)


def _need_layout(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise Unsupported(f"its weights have {bits} bits, not 2, 4 or 8")
    if block_size < 16 or block_size.bit_count() != 1:
        raise Refusal(f"its block_size {block_size} is not a power of two from 16 on")


def _rows(g: Context, x: ir.Value, what: str, *shape: int) -> ir.Value:
    """An operand as a matrix. Quantisers have written these both flat and with axes."""
    if math.prod(dims(x)) != math.prod(shape):
        raise Refusal(f"its {what} have the shape {dims(x)}, but must fill {shape}")
    return g.reshape(x, shape)


def _unpacked_weight(g: Context, packed: ir.Value, bits: int, count: int) -> ir.Value:
    """As `_unpacked`, for a matrix. A constant is taken apart now, and packed again later."""
    if not is_constant(packed) or dtype(packed) != U8:
        return _unpacked(g, packed, bits, count)
    if (data := constant(packed)) is None:
        return new_absent(AbsentTensor(U8, (dims(packed)[0], count)))
    levels = data[..., None] >> np.arange(0, 8, bits, dtype=U8) & 2**bits - 1
    return g.const(levels.reshape(len(data), -1)[:, :count])


def _unpacked(g: Context, packed: ir.Value, bits: int, count: int) -> ir.Value:
    """The first `count` numbers along the last axis. A byte's low bits come first."""
    levels = g.cast(with_folding_barrier(g, packed), I32)
    if bits < 8:
        levels = digits(g, levels, 2**bits, 8 // bits)
    return g.slice(levels, {-1: slice(count)})
