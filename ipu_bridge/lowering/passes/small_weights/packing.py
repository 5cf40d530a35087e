"""Several levels of fewer than 8 bits in each byte.

PopART has no arithmetic on bytes, and its bitwise operators take 32-bit words. So the device takes
a byte apart in the float dtype that the weight is wanted in, which holds every step exactly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I8, U8
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.absent import AbsentTensor
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, dtype, new_absent, new_constant


class Packed(NamedTuple):
    """The levels are cut into equal runs along `axis`, each with its own bits of the bytes."""

    data: ir.Value
    bits: int = 8
    axis: int = 0
    length: int = 0  # of that axis before packing
    lowest: int = 0  # the level that is stored as zero


def pack(weight: ir.Value, spared_axis: int | None) -> Packed:
    """Any part along `spared_axis` can be unpacked by itself."""
    bits, shape, levels = marks.BITS.get(weight) or 8, dims(weight), constant(weight)
    axes = [axis for axis, size in enumerate(shape) if axis != spared_axis and size > 1]
    if bits == 8 or not axes:
        return Packed(weight)
    runs = 8 // bits
    # The outermost axis that wastes least, because long runs are cheap for the device to join.
    axis = min(axes, key=lambda axis: -shape[axis] % runs / shape[axis])
    run, lowest = -(-shape[axis] // runs), -(2 ** (bits - 1)) if dtype(weight) == I8 else 0
    packed_shape = (*shape[:axis], run, *shape[axis + 1 :])
    if levels is None:
        unknown = new_absent(AbsentTensor(U8, packed_shape), weight.name)
        return Packed(unknown, bits, axis, shape[axis], lowest)
    data = np.zeros(packed_shape, U8)
    for place in range(runs):
        own = np.moveaxis(levels, axis, 0)[place * run : (place + 1) * run]
        np.moveaxis(data, axis, 0)[: len(own)] |= (own - lowest).astype(U8) << place * bits
    return Packed(new_constant(data, weight.name), bits, axis, shape[axis], lowest)


def unpack(g: Builder, packed: Packed, floats: ir.Value) -> ir.Value:
    """The levels in `floats`, which are the packed bytes or a part of them, after a Cast."""
    if packed.bits == 8:
        return floats
    base, runs = 2**packed.bits, []
    for _ in range(8 // packed.bits - 1):
        higher = g.op("Floor", g.mul(floats, 1 / base))
        runs.append(g.sub(floats, g.mul(higher, base)))
        floats = higher
    levels = g.slice(g.concat([*runs, floats], packed.axis), {packed.axis: slice(packed.length)})
    return g.add(levels, packed.lowest) if packed.lowest else levels
