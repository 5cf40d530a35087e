"""Operators on the spatial axes of [batch, channels, ...]: convolutions, pools and resizing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    F32,
    Dims,
)
from ipu_bridge.dialect.operators import axis_rules
from ipu_bridge.dialect.operators.record import (
    FLOATS,
    SAME_IN_ONNX,
    Family,
    Gradient,
    KernelKind,
    Numerics,
    Operator,
    Results,
)
from ipu_bridge.dialect.shapes import (
    need,
    need_per_channel,
    static_numbers,
)
from ipu_bridge.dialect.values import attributes, dims, dtype, rank


def _need_window(x: ir.Value, kernel: Sequence[int], strides: Sequence[int], pads: Any) -> None:
    fits = rank(x) - 2 == len(kernel) == len(strides) == len(pads) / 2 > 0
    fits = fits and min(*kernel, *strides) > 0 and min(pads) >= 0
    cause = f"kernel {list(kernel)}, strides {list(strides)} and pads {list(pads)}"
    need(fits, f"{cause} do not fit the shape {dims(x)}")


def _window_counts(
    x: ir.Value, extents: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Dims:
    _need_window(x, extents, strides, pads)
    padded = [size + pads[i] + pads[i + len(extents)] for i, size in enumerate(dims(x)[2:])]
    counts = tuple((p - e) // s + 1 for p, e, s in zip(padded, extents, strides, strict=True))
    need(min(counts) > 0, f"the window {list(extents)} is larger than the padded input {padded}")
    return counts


def _conv_shape(
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    group: int,
) -> Dims:
    filters, channels, *kernel = dims(weight)
    fits = kernel == list(kernel_shape) and dims(x)[1] == channels * group and filters % group == 0
    need(fits, f"weights {dims(weight)} in {group} group(s) do not fit the input {dims(x)}")
    need_per_channel(filters, bias)
    extents = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    return (dims(x)[0], filters, *_window_counts(x, extents, strides, pads))


def _conv_transpose_shape(
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    output_padding: Sequence[int],
    group: int,
) -> Dims:
    channels, filters, *kernel = dims(weight)
    fits = kernel == list(kernel_shape) and dims(x)[1] == channels and channels % group == 0
    need(fits, f"weights {dims(weight)} in {group} group(s) do not fit the input {dims(x)}")
    _need_window(x, kernel, strides, pads)
    need_per_channel(filters * group, bias)
    sizes = [
        (size - 1) * strides[i] + kernel[i] + output_padding[i] - pads[i] - pads[i + len(kernel)]
        for i, size in enumerate(dims(x)[2:])
    ]
    need(min(sizes) > 0, f"the pads {list(pads)} leave no output")
    return (dims(x)[0], filters * group, *sizes)


def _pool_shape(
    x: ir.Value, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Dims:
    counts = _window_counts(x, kernel_shape, strides, pads)
    narrow = all(pad < size for pad, size in zip(pads, [*kernel_shape] * 2, strict=True))
    need(narrow, f"the pads {list(pads)} are as wide as the window {list(kernel_shape)}")
    return (*dims(x)[:2], *counts)


def _global_pool_shape(x: ir.Value) -> Dims:
    need(rank(x) >= 3, f"the shape {dims(x)} has no spatial axis")
    return (*dims(x)[:2], *[1] * (rank(x) - 2))


def _resize_shape(x: ir.Value, _: ir.Value, scales: ir.Value, **modes: str) -> Dims:
    factors = np.array(static_numbers(scales), np.float32)
    need(len(factors) == rank(x), f"the scales {factors} do not fit the shape {dims(x)}")
    return tuple(np.floor(np.array(dims(x), np.float32) * factors).astype(int).tolist())


def _resize_restrictions(node: ir.Node) -> Iterator[str]:
    if attributes(node).get("mode") == "linear" and dtype(node.outputs[0]) != F32:
        yield "PopART interpolates only float32 data"


_WINDOW = {"kernel_shape": list, "strides": list, "pads": list}

_spatial = functools.partial(
    Operator,
    domain="",
    dtypes=FLOATS,
    result_dtypes=(None,),
    standard=SAME_IN_ONNX,
    numpy=None,
    family=Family.LAYER,
    gradient=Gradient.RULE,
    in_place=False,
    pure=True,
)
_convolution = functools.partial(
    _spatial,
    roles="ddd",
    optional=1,
    axes=axis_rules.convolved,
    may_be_empty=(),
    restrictions=None,
    results=Results.MAY_OVERFLOW,
    numerics=Numerics.NONE,
    carries_infinity=False,
)
_pool = functools.partial(
    _spatial,
    roles="d",
    optional=0,
    may_be_empty=(),
    restrictions=None,
    axes=axis_rules.windowed,
)

OPERATORS = {
    "Conv": _convolution(
        attributes={**_WINDOW, "dilations": list, "group": int},
        shapes=_conv_shape,
        kernel=KernelKind.CONVOLUTION,
    ),
    "ConvTranspose": _convolution(
        attributes={**_WINDOW, "output_padding": list, "group": int},
        shapes=_conv_transpose_shape,
        kernel=KernelKind.TRANSPOSED_CONVOLUTION,
    ),
    "AveragePool": _pool(
        attributes=_WINDOW,
        shapes=_pool_shape,
        kernel=KernelKind.POOL,
        results=Results.MAY_OVERFLOW,
        numerics=Numerics.SUMS | Numerics.KEEPS_MAGNITUDE,
        carries_infinity=False,
    ),
    "MaxPool": _pool(
        attributes=_WINDOW,
        shapes=_pool_shape,
        kernel=KernelKind.POOL,
        results=Results.EXACT,
        numerics=Numerics.KEEPS_MAGNITUDE,
        carries_infinity=True,
    ),
    "GlobalAveragePool": _pool(
        attributes={},
        shapes=_global_pool_shape,
        kernel=KernelKind.REDUCTION,
        results=Results.NO_OVERFLOW,
        numerics=Numerics.SUMS | Numerics.KEEPS_MAGNITUDE,
        carries_infinity=True,
    ),
    "GlobalMaxPool": _pool(
        attributes={},
        shapes=_global_pool_shape,
        kernel=KernelKind.REDUCTION,
        results=Results.EXACT,
        numerics=Numerics.KEEPS_MAGNITUDE,
        carries_infinity=False,
    ),
    # Operands: the data, an empty roi, and scales. There is no `sizes`: PopART can round it down.
    "Resize": _spatial(
        roles="dff",
        optional=0,
        may_be_empty=(1,),
        attributes={
            "mode": ("nearest", "linear"),
            "coordinate_transformation_mode": ("asymmetric", "half_pixel", "align_corners"),
            "nearest_mode": ("floor",),
        },
        restrictions=_resize_restrictions,
        shapes=_resize_shape,
        kernel=KernelKind.RESIZE,
        axes=axis_rules.resized,
        results=Results.MAY_OVERFLOW,
        numerics=Numerics.KEEPS_MAGNITUDE,
        carries_infinity=False,
    ),
}
