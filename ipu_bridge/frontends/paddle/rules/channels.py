"""Where a tensor's channels are, and operators that move values between channels and space."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ipu_bridge.dialect.values import rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule


def is_channels_last(data_format: str) -> bool:
    if data_format not in ("NLC", "NWC", "NHWC", "NDHWC"):
        if data_format in ("NC", "NCL", "NCW", "NCHW", "NCDHW", "AnyLayout", "Anylayout", ""):
            return False
        raise Refusal(f"data_format={data_format!r} is not supported")
    return True


def to_channels_first(g: Emitter, x: ir.Value, data_format: str) -> ir.Value:
    return g.transpose(x, [0, -1, *range(1, rank(x) - 1)]) if is_channels_last(data_format) else x


def from_channels_first(g: Emitter, y: ir.Value, like: ir.Value, data_format: str) -> ir.Value:
    return g.transpose(y, [0, *range(2, rank(like)), 1]) if is_channels_last(data_format) else y


def channels_first(function: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Lets a rule written for NCHW take `data_format`."""

    @functools.wraps(function)
    def wrapped(
        g: Emitter, x: ir.Value, *operands: Any, data_format: str = "NCHW", **attrs: Any
    ) -> ir.Value:
        y = function(g, to_channels_first(g, x, data_format), *operands, **attrs)
        return from_channels_first(g, y, x, data_format)

    return wrapped


def per_channel(g: Emitter, vector: ir.Value, x: ir.Value, data_format: str = "NCHW") -> ir.Value:
    """Shaped to broadcast against `x`."""
    return g.reshape(vector, [-1] + [1] * (0 if is_channels_last(data_format) else rank(x) - 2))


@rule("pixel_shuffle")
@channels_first
def pixel_shuffle(g: Emitter, x: ir.Value, *, upscale_factor: int) -> ir.Value:
    return g.op("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")


@rule("pixel_unshuffle")
@channels_first
def pixel_unshuffle(g: Emitter, x: ir.Value, *, downscale_factor: int) -> ir.Value:
    height, width = (g.op("Div", size, downscale_factor) for size in g.sizes(x)[2:])
    blocks = g.reshape(x, [0, 0, height, downscale_factor, width, downscale_factor])
    return g.reshape(g.transpose(blocks, [0, 1, 3, 5, 2, 4]), [0, -1, height, width])


@rule("channel_shuffle")
@channels_first
def channel_shuffle(g: Emitter, x: ir.Value, *, groups: int) -> ir.Value:
    grouped = g.reshape(x, [0, groups, -1, *g.sizes(x)[2:]])
    return g.reshape(g.transpose(grouped, [0, 2, 1, 3, 4]), g.sizes(x))


@rule("temporal_shift")
@channels_first
def temporal_shift(g: Emitter, x: ir.Value, *, seg_num: int, shift_ratio: float) -> ir.Value:
    """One share of the channels comes from the frame before, and another from the frame after."""
    (channels,) = g.ints(g.size(x, 1), "number of channels")
    cuts = [0, int(channels * shift_ratio), int(channels * 2 * shift_ratio), channels]
    clips = g.op("Pad", g.reshape(x, [-1, seg_num, *g.sizes(x)[1:]]), [1, 1], None, [1])
    parts = [
        g.op("Slice", clips, [frame, start], [frame + seg_num, end], [1, 2])
        for frame, start, end in zip((0, 2, 1), cuts, cuts[1:], strict=False)
    ]
    return g.reshape(g.op("Concat", *parts, axis=2), g.sizes(x))


legacy("pixel_shuffle pixel_unshuffle channel_shuffle temporal_shift")
legacy("shuffle_channel", to="channel_shuffle", group="groups")
