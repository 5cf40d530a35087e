"""Pools, plain and adaptive."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, Array
from ipu_bridge.dialect import values
from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.channels import channels_first
from ipu_bridge.frontends.paddle.rules.convolution import padding


@rule("pool2d", "pool3d", "lp_pool2d")
@channels_first
def pool(
    g: Emitter,
    x: ir.Value,
    size: Ints | None = None,
    *,
    pooling_type: str,
    strides: Sequence[int],
    paddings: Sequence[int],
    kernel_size: Sequence[int] = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    norm_type: float = 2.0,
) -> ir.Value:
    """With `adaptive`, the kernel size is the size of the result."""
    kernel = g.ints(kernel_size if size is None else size, "kernel size")
    if pooling_type not in ("max", "avg", "lp"):
        raise Refusal(f"pooling_type={pooling_type!r} is not supported")
    is_max = pooling_type == "max"
    if global_pooling or (adaptive and set(kernel) == {1}):
        return g.op("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    if adaptive:
        return _adaptive(g, x, kernel, is_max)
    pads = padding(g, x, kernel, strides, paddings, padding_algorithm)
    if pads is None:
        if not is_max and not exclusive:
            raise Refusal("it counts SAME padding of a free dimension", "Export with fixed sizes.")
        window = {"kernel_shape": kernel, "strides": strides, "auto_pad": "SAME_UPPER"}
        return g.op("MaxPool" if is_max else "AveragePool", x, **window)
    if is_max:
        return _max_pool(g, x, kernel, strides, pads, ceil_mode)
    if pooling_type == "avg":
        return _average_pool(g, x, kernel, strides, pads, ceil_mode, exclusive)
    powers = _padded(g, g.op("Pow", x, norm_type), _with_ceiling(pads, strides, ceil_mode), 0)
    means = g.op("AveragePool", powers, kernel_shape=kernel, strides=strides)
    # A window that is larger than the input is cut to it.
    held = g.op("ReduceProd", g.op("Min", g.op("Shape", powers, start=2), kernel))
    return g.op("Pow", g.op("Mul", means, g.cast(held, values.dtype(x))), 1 / norm_type)


legacy("pool2d pool3d", "X @ksize")


def _with_ceiling(pads: Sequence[int], strides: Sequence[int], ceil_mode: bool) -> list[int]:
    """Unlike ONNX's, Paddle's `ceil_mode` keeps a last window that starts past the input."""
    extra = [0] * len(strides) + [(stride - 1) * ceil_mode for stride in strides]
    return [pad + more for pad, more in zip(pads, extra, strict=True)]


def _is_native(pads: Sequence[int], kernel: Sequence[int]) -> bool:
    return all(pad < size for pad, size in zip(pads, [*kernel] * 2, strict=True))


def _padded(g: Emitter, x: ir.Value, pads: list[int], fill: float) -> ir.Value:
    return g.op("Pad", x, pads, fill, range(2, 2 + len(pads) // 2))


def _max_pool(
    g: Emitter, x: ir.Value, kernel: list[int], strides: Sequence[int], pads: list[int], ceil: bool
) -> ir.Value:
    pads = _with_ceiling(pads, strides, ceil)
    if _is_native(pads, kernel):
        return g.op("MaxPool", x, kernel_shape=kernel, strides=strides, pads=pads)
    lowest = ml_dtypes.finfo(values.dtype(x)).min  # type: ignore[no-untyped-call]
    padded = _padded(g, x, pads, float(lowest))
    return g.op("MaxPool", padded, kernel_shape=kernel, strides=strides)


def _average_pool(
    g: Emitter,
    x: ir.Value,
    kernel: list[int],
    strides: Sequence[int],
    given: list[int],
    ceil: bool,
    exclusive: bool,
) -> ir.Value:
    window, pads = {"kernel_shape": kernel, "strides": strides}, _with_ceiling(given, strides, ceil)
    # Padding that counts reaches as far past the end as it does before the start.
    counted = [
        0 if exclusive else min(pair) for pair in zip(pads, pads[: len(kernel)] * 2, strict=True)
    ]
    if _is_native(pads, kernel) and (exclusive or counted == pads):
        return g.op("AveragePool", x, **window, pads=pads, count_include_pad=int(not exclusive))
    ones = g.op("Expand", g.const(1, values.dtype(x)), g.vector([1, 1, *g.sizes(x)[2:]]))
    rest = [pad - part for pad, part in zip(pads, counted, strict=True)]
    shares = g.op("AveragePool", _padded(g, _padded(g, ones, counted, 1), rest, 0), **window)
    return g.op("Div", g.op("AveragePool", _padded(g, x, pads, 0), **window), shares)


def _adaptive_windows(g: Emitter, size: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
    """The places that each window reads, as [count, widest], and which of them are repeats."""
    steps = g.op("Mul", g.unsqueeze(g.range(count), [1]), size)
    starts = g.op("Div", steps, count)
    lasts = g.op("Div", g.op("Add", steps, g.op("Sub", size, 1)), count)
    widest = g.op("Add", g.op("ReduceMax", g.op("Sub", lasts, starts)), 1)
    places = g.op("Add", starts, g.range(widest))
    return g.op("Min", places, lasts), g.op("Greater", places, lasts)


def _adaptive(g: Emitter, x: ir.Value, counts: list[int], is_max: bool) -> ir.Value:
    sizes = g.known(g.sizes(x)[2:])
    if sizes and not any(size % count for size, count in zip(sizes, counts, strict=True)):
        kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
        return g.op("MaxPool" if is_max else "AveragePool", x, kernel_shape=kernel, strides=kernel)
    y = x
    for axis, count in enumerate(counts, 2):
        places, repeats = _adaptive_windows(g, g.size(x, axis), count)
        y = g.op("Gather", y, places, axis=axis)
        if not is_max:
            real = g.cast(g.op("Not", repeats), values.dtype(x))
            weights = g.op("Div", real, g.op("ReduceSum", real, [1]))
            y = g.op("Mul", y, g.unsqueeze(weights, range(axis + 1 - rank(x), 0)))
        y = g.op("ReduceMax" if is_max else "ReduceSum", y, [axis + 1], keepdims=0)
    return y


@rule("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    g: Emitter,
    x: ir.Value,
    *,
    kernel_size: list[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> tuple[ir.Value, ir.Value]:
    """An index is a place within one channel's plane."""
    area = g.op("ReduceProd", g.vector(g.sizes(x)[2:]))
    if not adaptive and not global_pooling:
        pads = _with_ceiling([*paddings] * 2, strides, ceil_mode)
        if not _is_native(pads, kernel_size):
            raise Refusal("one of its windows may hold only padding, which has no index")
        y, places = g.multi("MaxPool", 2, x, kernel_shape=kernel_size, strides=strides, pads=pads)
        return y, g.cast(g.op("Mod", places, area), I32)
    counts = [1] * len(kernel_size) if global_pooling else kernel_size
    y, places = x, g.op("Expand", g.reshape(g.range(area), g.sizes(x)[2:]), g.op("Shape", x))
    for axis in range(rank(x) - 1, 1, -1):  # the last axis first, so that ties go to the first
        read, _ = _adaptive_windows(g, g.size(x, axis), counts[axis - 2])
        y, places = (g.op("Gather", v, read, axis=axis) for v in (y, places))
        best = g.op("ArgMax", y, axis=axis + 1)
        chosen = (g.op("GatherElements", v, best, axis=axis + 1) for v in (y, places))
        y, places = (g.op("Squeeze", v, [axis + 1]) for v in chosen)
    return y if g.wants(1) else _adaptive(g, x, counts, True), g.cast(places, I32)


legacy("max_pool2d_with_index max_pool3d_with_index", "X", "Out Mask", ksize="kernel_size")


def _fractional_windows(size: int, count: int, kernel: int, u: float) -> Array:
    """The places that each window reads, as [count, widest]; a narrow one repeats its last."""
    step, shift = np.float32(size - kernel) / np.float32(count - bool(kernel)), np.float32(u)
    if not kernel:
        base = size // count
        shift *= min((base + 2) / step - 1, (size + 1 - base) / step - (count - 1))
    edges = ((np.arange(count + 1, dtype=np.float32) + shift) * step).astype(int) - int(
        shift * step
    )
    starts, ends = edges[:-1], np.minimum(edges[:-1] + kernel if kernel else edges[1:], size)
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)


@rule("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    g: Emitter,
    x: ir.Value,
    *,
    output_size: Sequence[int],
    kernel_size: Sequence[int],
    random_u: float,
    return_mask: bool = False,
) -> ir.Value:
    if not random_u:
        raise Refusal("its windows are drawn at random on every call", "Give it a random_u.")
    sizes, y = g.known(g.sizes(x)[2:]), x
    if sizes is None:
        raise Refusal("its windows depend on a free dimension", "Export with fixed sizes.")
    for axis, (size, count, kernel) in enumerate(
        zip(sizes, output_size, kernel_size, strict=True), 2
    ):
        if not (kernel < size and bool(kernel) < count <= size):
            raise Refusal(f"it cannot fit {count} windows to a size of {size}")
        y = g.op("Gather", y, _fractional_windows(size, count, kernel, random_u), axis=axis)
        y = g.op("ReduceMax", y, [axis + 1], keepdims=0)
    return y


@rule("unpool", "unpool3d")
def unpool(
    g: Emitter,
    x: ir.Value,
    indices: ir.Value,
    size: Ints | None = None,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    output_size: Sequence[int] = (),
    padding: Sequence[int] = (),
    paddings: Sequence[int] = (),
    data_format: str = "NCHW",  # Paddle takes no other
) -> ir.Value:
    sizes = g.vector(output_size if size is None else size)
    planes = g.sizes(x)[:2]
    flat = g.vector([*planes, g.op("ReduceProd", sizes)])
    zeros = g.op("Expand", g.const(0, values.dtype(x)), flat)
    y = g.op("ScatterElements", zeros, *(g.reshape(v, [0, 0, -1]) for v in (indices, x)), axis=2)
    return g.reshape(y, [*planes, sizes])


legacy("unpool unpool3d", "X Indices @output_size", unpooling_type=None)
