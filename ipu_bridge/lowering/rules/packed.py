"""Weights in GGUF's block formats.

The formats with blocks of 32 are decoded on the device, so a weight stays packed. The others are
decoded while compiling, by ONNX's reference implementation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx import helper

from ipu_bridge.base.dtypes import F16, F32, I8, I32, U8, U16, Array
from ipu_bridge.dialect.values import constant, dims, dtype
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.idioms.integers import split_low
from ipu_bridge.lowering.idioms.small_weights import with_folding_barrier
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.bit_packing import digits
from ipu_bridge.lowering.rules.casts import cast

_BLOCK = 32
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_NON_LINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
# The bytes of a block's scale, offset, fifth bits and codes; then the number each code stands for.
_LAYOUTS = {
    "gguf:q4_0": ((2, 0, 0, 16), np.arange(-8, 8)),
    "gguf:q4_1": ((2, 2, 0, 16), np.arange(16)),
    "gguf:q5_0": ((2, 0, 4, 16), np.arange(-16, 16)),
    "gguf:q5_1": ((2, 2, 4, 16), np.arange(32)),
    "gguf:q8_0": ((2, 0, 0, 32), np.arange(256).astype(I8)),
    "gguf:iq4_nl": ((2, 0, 0, 16), np.array(_NON_LINEAR)),
    # Doubled, with the scale halved, so that the largest scale is finite.
    "gguf:mxfp4": ((1, 0, 0, 16), 2 * np.concatenate([_E2M1, 0 - _E2M1])),
}


@rule("DequantizePacked")
def dequantize_packed(
    g: Context, x: ir.Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> ir.Value:
    if format in _LAYOUTS:
        y = _decoded(g, x, format, shape)
    elif (data := constant(x)) is not None:
        g.reserve(shape, F32, data.nbytes)
        y = g.const(_by_reference(data, format, shape))
    else:
        raise Unsupported(
            f"only {', '.join(_LAYOUTS)} can be decoded at run time, and it is {format}",
            "Make the packed bytes a weight, or give them with constant_inputs=.",
        )
    return cast(g, y, to=output_dtype)


def _decoded(g: Context, x: ir.Value, format: str, shape: Sequence[int]) -> ir.Value:
    sizes, levels = _LAYOUTS[format]
    blocks = math.prod(shape) // _BLOCK
    if shape[-1] % _BLOCK or dims(x) != (blocks * sum(sizes),) or dtype(x) != U8:
        raise Refusal(f"{dtype(x)} of shape {dims(x)} is not a {format} tensor of {tuple(shape)}")
    if not blocks:
        return g.full(shape, 0, F32)
    scale, offset, fifth, codes = g.split(g.reshape(x, [blocks, sum(sizes)]), sizes, 1)
    codes = g.cast(with_folding_barrier(g, codes), I32)
    if dims(codes)[1] < _BLOCK:
        high, low = split_low(g, codes, 16)
        codes = g.concat([low, high], 1)
    if dims(fifth)[1]:
        codes = g.add(
            codes, g.mul(digits(g, g.cast(with_folding_barrier(g, fifth), I32), 2, 8), 16)
        )
    with g.full_precision():
        y = g.mul(g.gather(g.const(levels, F32), codes, 0), _number(g, scale))
        return g.reshape(g.add(y, _number(g, offset)) if dims(offset)[1] else y, shape)


def _number(g: Context, field: ir.Value) -> ir.Value:
    """Decode a block's scale or offset: a power of two from one byte, or a float16 from two.

    This takes arithmetic, because PopART cannot reinterpret bits.
    """
    octets = g.cast(field, I32)
    if dims(field)[1] == 1:
        return g.gather(g.const(2.0 ** np.arange(-128, 128), F32), octets, 0)
    bits = g.reduce("ReduceSum", g.mul(octets, [1, 256]), [1], keepdims=True)
    return g.gather(g.const(np.arange(2**16, dtype=U16).view(F16), F32), bits, 0)


def _by_reference(data: Array, format: str, shape: Sequence[int]) -> Array:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    node = helper.make_node("DequantizePacked", ["x"], ["y"], format=format, shape=shape)
    return np.asarray(ReferenceEvaluator(node).run(None, {"x": data}))[0]
