"""Weights that are stored as bytes, and that the device turns into floats as it needs them."""

from __future__ import annotations

import contextlib
import math

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, HALF_MAX, I8, U8
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, dtype, is_absent, is_constant, operands

FOLDED_ELEMENTS = 1024  # a weight up to this size is not worth the code that would expand it
PIECE_BYTES = 2**24  # of the floats that are expanded at once: about 2% of a Mk2's memory
# Half precision holds a scale of this size to one part in 256, and a smaller one less well.
_SMALLEST_HALF_SCALE = 2.0**-17


def is_small_weight(value: ir.Value) -> bool:
    """Whether the value is a constant of bytes that is worth keeping so."""
    is_large = dtype(value).itemsize == 1 and math.prod(dims(value)) > FOLDED_ELEMENTS
    return is_large and is_constant(value)


def with_folding_barrier(g: Builder, weight: ir.Value) -> ir.Value:
    """Keep a large 8-bit weight from being folded into a wider constant.

    The builder and PopART both fold a Cast of a constant, but neither folds this Expand.
    """
    if not is_small_weight(weight):
        return weight
    return g.reshape(g.op("Expand", weight, (1, *dims(weight))), dims(weight))


def behind_barrier(value: ir.Value) -> ir.Value | None:
    """The weight for which `with_folding_barrier` gave this value."""
    reshape = value.producer()
    expand = operands(reshape)[0].producer() if reshape and reshape.op_type == "Reshape" else None
    if expand is None or expand.op_type != "Expand":
        return None
    weight = operands(expand)[0]
    is_bytes = dtype(weight) in (I8, U8) and is_constant(weight)
    return (
        weight if is_bytes and dims(expand.outputs[0])[1:] == dims(weight) == dims(value) else None
    )


def expanded(
    g: Builder, levels: ir.Value, scale: ir.Value, zero: ir.Value | None = None, bits: int = 8
) -> ir.Value:
    """`(levels - zero) * scale` for a constant of bytes, each of which uses `bits` bits.

    The other two are float32, and broadcast against it.
    """
    if bits < 8 and is_small_weight(levels):
        marks.BITS.set(levels, bits)
    with contextlib.nullcontext() if _suits_half(scale) else g.full_precision():
        real = g.cast(with_folding_barrier(g, levels), F32)
        return g.mul(real if zero is None else g.sub(real, zero), scale)


def expanded_in_blocks(
    g: Builder,
    levels: ir.Value,
    scale: ir.Value,
    zero: ir.Value | None,
    axis: int,
    block_size: int,
    bits: int,
) -> ir.Value:
    """As `expanded`, with a scale for each block along an axis. The last block may be short."""
    shape, blocks = dims(levels), dims(scale)[axis]
    before, after = shape[:axis], shape[axis + 1 :]
    if missing := blocks * block_size - shape[axis]:
        levels = g.concat([levels, g.full((*before, missing, *after), 0, dtype(levels))], axis)
    levels = g.reshape(levels, (*before, blocks, block_size, *after))
    if zero is not None and dims(zero) == dims(scale):
        zero = g.unsqueeze(zero, [axis + 1])
    real = expanded(g, levels, g.unsqueeze(scale, [axis + 1]), zero, bits)
    whole = g.reshape(real, (*before, blocks * block_size, *after))
    return g.slice(whole, {axis: slice(shape[axis])})


def _suits_half(scale: ir.Value) -> bool:
    if (data := constant(scale)) is None:
        return is_absent(scale)
    sizes = np.abs(data)
    is_fine = (sizes == 0) | ((sizes >= _SMALLEST_HALF_SCALE) & (sizes <= HALF_MAX / 256))
    return bool(is_fine.all())
