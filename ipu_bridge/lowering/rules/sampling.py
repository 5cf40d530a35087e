"""GridSample and AffineGrid, and the reading of pixels at computed places that others share."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I32
from ipu_bridge.dialect.values import dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, rule

_MODES = {
    "nearest": "nearest",
    **dict.fromkeys(["linear", "bilinear"], "linear"),
    **dict.fromkeys(["cubic", "bicubic"], "cubic"),
}
_CUBIC_A = -0.75
_BEYOND_REACH = 4  # pixels; no filter reads this far


class Tap(NamedTuple):
    """One of the pixels that are read along an axis, for every result at once."""

    position: ir.Value  # a whole float32; one outside the image reads the nearest edge
    weight: ir.Value | None = None


@rule("GridSample")
def grid_sample(
    g: Context,
    x: ir.Value,
    grid: ir.Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> ir.Value:
    (batch, channels, *sizes), points = dims(x), dims(grid)[1:-1]
    if mode not in _MODES:
        raise Refusal(f"ONNX has no mode {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise Refusal(f"ONNX has no padding_mode {padding_mode!r}")
    if dims(grid) != (batch, *points, len(sizes)) or rank(grid) != rank(x):
        raise Refusal(f"its grid of shape {dims(grid)} does not fit the shape {dims(x)}")
    if mode != "nearest" and dtype(x).kind != "f":
        raise Unsupported(f"it interpolates {dtype(x)} values", "Cast them to float32 first.")

    places = []
    with g.full_precision():
        flat = g.reshape(g.cast(grid, F32), [batch, math.prod(points), len(sizes)])
        for axis, size in enumerate(sizes):
            part = g.slice(flat, {2: slice(len(sizes) - 1 - axis, len(sizes) - axis)})
            at = g.add(g.reshape(part, dims(flat)[:2]), 1)
            if align_corners:
                places.append(g.mul(at, (size - 1) / 2))
            else:
                places.append(g.sub(g.mul(at, size / 2), 0.5))
    y = sample(g, x, places, _MODES[mode], padding_mode, bool(align_corners))
    return g.reshape(g.move_axis(y, -1, 1), [batch, channels, *points])


@rule("AffineGrid")
def affine_grid(g: Context, theta: ir.Value, size: ir.Value, *, align_corners: int = 0) -> ir.Value:
    """This has a rule because ONNX's function body would round coordinates in float16."""
    batch, _, *sizes = g.ints(size, "size")
    count = len(sizes)
    if dims(theta) != (batch, count, count + 1) or min(sizes) < 0:
        raise Refusal(f"its theta of shape {dims(theta)} does not fit a batch of {batch} {sizes}")
    g.reserve([*sizes, count + 1], F32)
    axes = [(2 * np.arange(n) + 1 - n) / max(n - bool(align_corners), 1) for n in sizes]
    columns = [*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sizes)]
    points = np.stack(columns, -1).reshape(-1, count + 1).astype(dtype(theta))
    with g.full_precision():
        grid = g.op("MatMul", points, g.transpose(theta, [0, 2, 1]))
    return g.reshape(grid, [batch, *sizes, count])


def sample(
    g: Context,
    x: ir.Value,
    places: Sequence[ir.Value],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> ir.Value:
    """`places` holds pixel coordinates [batch, points] by axis. Gives [batch, points, channels]."""
    batch, _, *sizes = dims(x)
    axes = []
    with g.full_precision():
        for at, size in zip(places, sizes, strict=True):
            if padding == "reflection":
                taps = filter_taps(g, at, mode)
                axes.append([Tap(_reflected(g, p, size, align_corners), w) for p, w in taps])
            else:  # an infinite coordinate would have no fraction
                taps = filter_taps(g, clamp(g, at, -_BEYOND_REACH, size + _BEYOND_REACH), mode)
                axes.append([Tap(g.add(p, 1), w) for p, w in taps] if padding == "zeros" else taps)
    if padding == "zeros":  # a frame of zeros, since a weight of 0 would let an infinity through
        x = g.op("Pad", x, [0, 0, *[1] * len(sizes)] * 2, mode="constant")
    images = g.const(np.arange(batch, dtype=I32)[:, None])
    return functools.reduce(g.add, weighted_pixels(g, x, images, axes))


def filter_taps(g: Context, at: ir.Value, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(g.op("NearbyInt", at))]
    low = g.op("Floor", at)
    after = g.sub(at, low)
    before = g.sub(1, after)
    if mode == "linear":
        return [Tap(low, before), Tap(g.add(low, 1), after)]

    def near(d: ir.Value) -> ir.Value:
        return g.add(g.mul(g.sub(g.mul(d, _CUBIC_A + 2), _CUBIC_A + 3), g.mul(d, d)), 1)

    far = g.mul(g.mul(after, before), _CUBIC_A)
    return [
        Tap(g.sub(low, 1), g.mul(far, before)),
        Tap(low, near(after)),
        Tap(g.add(low, 1), near(before)),
        Tap(g.add(low, 2), g.mul(far, after)),
    ]


def weighted_pixels(
    g: Context, x: ir.Value, images: ir.Value, axes: Sequence[Sequence[Tap]]
) -> Iterator[ir.Value]:
    """For each choice of one tap by axis, its pixels times its weights, with channels last.

    `images` are valid int32 positions in the batch. They and the taps broadcast together.
    """
    batch, channels, *sizes = dims(x)
    if 0 in sizes:
        raise Refusal(f"it samples an empty image of shape {dims(x)}")
    rows = g.reshape(g.move_axis(x, 1, -1), [batch * math.prod(sizes), channels])
    first_row = g.mul(images, math.prod(sizes))
    steps = [
        [(g.mul(as_index(g, p, sizes[axis]), math.prod(sizes[axis + 1 :])), w) for p, w in taps]
        for axis, taps in enumerate(axes)
    ]
    for choice in itertools.product(*steps):
        pixels = g.gather(rows, functools.reduce(g.add, [s for s, _ in choice], first_row), 0)
        if weights := [w for _, w in choice if w is not None]:
            weight = g.cast(functools.reduce(g.mul, weights), dtype(x))
            pixels = g.mul(pixels, g.unsqueeze(weight, [-1]))
        yield pixels


def as_index(g: Context, position: ir.Value, size: int) -> ir.Value:
    """The nearest valid index. A NaN fails the comparison and becomes 0."""
    with g.full_precision():
        position = g.where(g.op("Greater", position, 0), position, 0)
        return g.cast(g.op("Min", position, size - 1), I32)


def clamp(g: Context, x: ir.Value, low: float, high: float) -> ir.Value:
    """Clamp `x` and keep any NaN, which Clip may lose, so that it shows in the result."""
    x = g.where(g.op("Less", x, low), low, x)
    return g.where(g.op("Greater", x, high), high, x)


def _reflected(g: Context, position: ir.Value, size: int, align_corners: bool) -> ir.Value:
    """Reflect a position into the image.

    It is mirrored at the outer pixels' centres if corners are aligned, and at their edges
    otherwise.
    """
    period = max(2 * (size - align_corners), 1)
    rest = g.sub(position, g.mul(g.op("Floor", g.div(position, period)), period))
    return g.op("Min", rest, g.sub(period - (not align_corners), rest))
