"""Convolutions, and the patches that they read."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules.channels import channels_first


def padding(
    g: Emitter,
    x: ir.Value,
    kernel: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str,
) -> list[int] | None:
    """ONNX's `pads`, or None for SAME padding that depends on a free dimension."""
    if algorithm == "VALID":
        return [0] * 2 * len(kernel)
    if algorithm == "EXPLICIT":
        paired = len(paddings) == 2 * len(kernel)
        return [*paddings[::2], *paddings[1::2]] if paired else [*paddings] * 2
    if algorithm != "SAME":
        raise Refusal(f"padding_algorithm={algorithm!r} is not supported")
    sizes = g.known([1 if s == 1 else n for n, s in zip(g.sizes(x)[2:], strides, strict=True)])
    if sizes is None:
        return None
    totals = [max(k - 1 - (n - 1) % s, 0) for n, k, s in zip(sizes, kernel, strides, strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _kernel(g: Emitter, weight: ir.Value) -> list[int]:
    return g.ints(g.sizes(weight)[2:], "kernel size")


@rule("conv2d", "conv3d", "depthwise_conv2d", "depthwise_conv2d_bias", "depthwise_conv3d_bias")
@channels_first
def conv(
    g: Emitter,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str = "EXPLICIT",
) -> ir.Value:
    """SAME padding cancels the dilation, as it does in Paddle."""
    pads = padding(g, x, _kernel(g, weight), strides, paddings, padding_algorithm)
    gaps = None if padding_algorithm == "SAME" else dilations
    window = {"strides": strides, "pads": pads, "auto_pad": None if pads else "SAME_UPPER"}
    return g.op("Conv", x, weight, bias, **window, dilations=gaps, group=groups)


@rule("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
@channels_first
def conv_transpose(
    g: Emitter,
    x: ir.Value,
    weight: ir.Value,
    size: Ints | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    output_padding: Sequence[int] = (),
    output_size: Sequence[int] = (),
    padding_algorithm: str = "EXPLICIT",
) -> ir.Value:
    pads = padding(g, x, _kernel(g, weight), strides, paddings, padding_algorithm)
    if pads is None:
        raise Refusal("its SAME padding depends on a free dimension", "Export with fixed sizes.")
    size = output_size if size is None else size
    is_sized = g.known(size) != []
    extra = [stride - 1 for stride in strides] if is_sized else list(output_padding) or None
    gaps = None if padding_algorithm == "SAME" else dilations
    window = {"strides": strides, "pads": pads, "dilations": gaps, "output_padding": extra}
    y = g.op("ConvTranspose", x, weight, **window, group=groups)
    return (
        g.op("Slice", y, [0] * len(strides), g.vector(size), range(2, rank(x))) if is_sized else y
    )


legacy("conv2d conv3d depthwise_conv2d", "Input Filter Bias", "Output")
legacy("conv2d_transpose depthwise_conv2d_transpose", "Input Filter @output_size", "Output")
legacy("conv3d_transpose", "Input Filter", "Output")


@rule("unfold")
def unfold(
    g: Emitter,
    x: ir.Value,
    *,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> ir.Value:
    y = g.op("Pad", x, list(paddings), None, [2, 3])
    for axis, kernel, stride, gap in zip((2, 4), kernel_sizes, strides, dilations, strict=True):
        end = g.op("Sub", g.size(y, axis), (kernel - 1) * gap)
        starts = g.op("Range", np.int64(0), g.scalar(end, I64), stride)
        taps = g.unsqueeze(g.op("Mul", g.range(kernel), gap), [1])
        y = g.op("Gather", y, g.op("Add", taps, starts), axis=axis)
    rows = g.op("Mul", g.size(x, 1), math.prod(kernel_sizes))
    return g.reshape(g.transpose(y, [0, 1, 2, 4, 3, 5]), [0, rows, -1])


@rule("fold")
def fold(
    g: Emitter,
    x: ir.Value,
    *,
    output_sizes: list[int],
    kernel_sizes: list[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> ir.Value:
    window = {"strides": strides, "pads": paddings, "dilations": dilations}
    return g.op("Col2Im", x, output_sizes, kernel_sizes, **window)


legacy("unfold fold", "X", "Y")
