"""Operators that read regions given at run time: RoiAlign, MaxRoiPool and DeformConv."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32
from ipu_bridge.dialect.values import constant, dims, dtype, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.registry import Context, need_rank, rule
from ipu_bridge.lowering.rules.sampling import (
    Tap,
    as_index,
    clamp,
    filter_taps,
    sample,
    weighted_pixels,
)

# Adaptive samples lie over half a pixel apart, so at most four touch a pixel. Two are a margin.
_SAMPLES_NEAR_A_PIXEL = 6


class _Bins(NamedTuple):
    """RoiAlign's bins along one axis. The values broadcast to [boxes, bins, 1, 1]."""

    size: int  # of the image
    start: ir.Value
    length: ir.Value
    samples: ir.Value  # in each bin; none if it is not positive

    def places(self, g: Context, numbers: ir.Value) -> ir.Value:
        offsets = g.div(g.mul(g.add(numbers, 0.5), self.length), g.op("Max", self.samples, 1))
        return g.add(self.start, offsets)

    def counts(self, g: Context, numbers: ir.Value, at: ir.Value) -> ir.Value:
        """1 for a sample that exists and lies within a pixel of the image, otherwise 0."""
        outside = g.op("Or", g.op("Less", at, -1), g.op("Greater", at, self.size))
        return g.cast(g.op("And", g.op("Less", numbers, self.samples), g.op("Not", outside)), F32)


@rule("RoiAlign")
def first_roi_align(
    g: Context,
    *operands: ir.Value,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> ir.Value:
    """Before opset 16, boxes are not shifted by half a pixel."""
    attrs: dict[str, Any] = {"output_height": output_height, "output_width": output_width}
    attrs |= {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": spatial_scale}
    return roi_align(g, *operands, coordinate_transformation_mode="output_half_pixel", **attrs)


@rule("RoiAlign", since=16)
def roi_align(
    g: Context,
    x: ir.Value,
    boxes: ir.Value,
    batch_indices: ir.Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> ir.Value:
    transformation, pooled = coordinate_transformation_mode, (output_height, output_width)
    if mode not in ("avg", "max"):
        raise Refusal(f"ONNX has no mode {mode!r}")
    if transformation not in ("half_pixel", "output_half_pixel"):
        raise Refusal(f"ONNX has no coordinate_transformation_mode {transformation!r}")
    _check_boxes(x, boxes, 4, pooled)
    if dims(batch_indices) != dims(boxes)[:1]:
        raise Refusal(f"it has {dims(boxes)[0]} boxes but batch indices {dims(batch_indices)}")
    if 0 in dims(boxes):
        return g.full([0, dims(x)[1], *pooled], 0, dtype(x))

    axes, shifted = [], transformation == "half_pixel"
    with g.full_precision():
        images = _images(g, x, batch_indices)
        corners = g.sub(g.mul(g.cast(boxes, F32), spatial_scale), shifted / 2)
        left, top, right, bottom = g.split(g.unsqueeze(corners, [2, 3]), [1] * 4, 1)
        for low, high, size, count in zip(
            (top, left), (bottom, right), dims(x)[2:], pooled, strict=True
        ):
            extent = g.sub(high, low)
            length = g.div(
                extent if shifted else g.where(g.op("Less", extent, 1), 1, extent), count
            )
            start = g.add(low, g.mul(np.arange(count, dtype=F32)[:, None, None], length))
            samples = g.const(sampling_ratio, F32) if sampling_ratio > 0 else g.op("Ceil", length)
            axes.append(_Bins(size, start, length, samples))
    if mode == "avg" and sampling_ratio <= 0:
        return _adaptive_mean(g, x, images, axes)

    taps = [_sample_taps(g, bins, axis) for axis, bins in enumerate(axes)]
    corner_values = weighted_pixels(g, x, g.reshape(images, [-1, 1, 1, 1]), taps)
    # ONNX's max is over the weighted corners, not over the interpolated samples.
    y = functools.reduce(g.add, corner_values) if mode == "avg" else _largest(g, corner_values)
    count, _, _, per_bin, channels = dims(y)
    y = g.reshape(y, [count, output_height, -1, output_width, per_bin, channels])
    y = g.reduce("ReduceMean" if mode == "avg" else "ReduceMax", y, [2, 4])
    return g.move_axis(y, -1, 1)


def _sample_taps(g: Context, bins: _Bins, axis: int) -> list[Tap]:
    """The pixels and weights that the samples read along one axis.

    Rows are shaped [boxes, bins * samples, 1, 1], and columns [boxes, 1, bins, samples].
    """
    known = constant(bins.samples)
    if known is None:
        raise Unsupported(
            "with mode='max' and no sampling_ratio, the number of samples depends on the boxes",
            "Export it with a positive sampling_ratio.",
        )
    most, (boxes, count, _, _) = max(int(known.max()), 1), dims(bins.start)
    g.reserve([boxes, count, most], F32)
    shape = [boxes, 1, count, most] if axis else [boxes, count * most, 1, 1]
    with g.full_precision():
        # A box with fewer samples than others repeats its last, which leaves a maximum as it is.
        numbers = g.const(np.minimum(np.arange(most), np.maximum(known - 1, 0)), F32)
        at = bins.places(g, numbers)
        counts = g.reshape(bins.counts(g, numbers, at), shape)
        taps = filter_taps(g, clamp(g, g.reshape(at, shape), 0, bins.size - 1), "linear")
        return [Tap(position, g.mul(weight, counts)) for position, weight in taps]


def _adaptive_mean(g: Context, x: ir.Value, images: ir.Value, axes: Sequence[_Bins]) -> ir.Value:
    """The number of samples has no bound, but their mean is a matrix product along each axis."""
    batch, channels, height, width = dims(x)
    rows, columns = (g.cast(_pixel_shares(g, bins), dtype(x)) for bins in axes)
    boxes, count, _ = dims(rows)
    if batch > 1:
        numbers = np.arange(batch, dtype=dtype(images))[:, None]
        own = g.op("Equal", g.reshape(images, [boxes, 1, 1, 1]), numbers)
        rows = g.mul(g.unsqueeze(rows, [2]), g.cast(own, dtype(x)))
    pixels = g.reshape(g.transpose(x, [0, 2, 1, 3]), [batch * height, channels * width])
    y = g.op("MatMul", g.reshape(rows, [boxes * count, batch * height]), pixels)
    y = g.reshape(y, [boxes, count * channels, width])
    y = g.op("MatMul", y, g.transpose(columns, [0, 2, 1]))
    return g.transpose(g.reshape(y, [boxes, count, channels, dims(y)[2]]), [0, 2, 1, 3])


def _pixel_shares(g: Context, bins: _Bins) -> ir.Value:
    """Each pixel's weight in each bin's mean, as [boxes, bins, pixels]."""
    pixels = np.arange(bins.size, dtype=F32)[:, None]
    with g.full_precision():
        samples = g.op("Max", bins.samples, 1)
        spacing = g.op("Max", g.div(bins.length, samples), 0.5)
        first = g.op("Floor", g.sub(g.div(g.sub(pixels - 1, bins.start), spacing), 0.5))
        first = g.op("Min", g.op("Max", first, 0), g.sub(samples, 1))
        numbers = g.add(first, np.arange(_SAMPLES_NEAR_A_PIXEL, dtype=F32))
        at = bins.places(g, numbers)
        distance = g.op("Abs", g.sub(clamp(g, at, 0, bins.size - 1), pixels))
        shares = g.mul(g.sub(1, clamp(g, distance, 0, 1)), bins.counts(g, numbers, at))
        return g.reduce("ReduceSum", g.div(shares, samples), [3])


@rule("MaxRoiPool")
def max_roi_pool(
    g: Context,
    x: ir.Value,
    boxes: ir.Value,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
) -> ir.Value:
    """Take each bin's maximum from two precomputed runs along each axis.

    Any bin is the union of two runs whose length is a power of two.
    """
    _check_boxes(x, boxes, 5, pooled_shape)
    if 0 in dims(boxes):
        return g.full([0, dims(x)[1], *pooled_shape], 0, dtype(x))
    with g.full_precision():
        batch_indices, corners = g.split(g.unsqueeze(g.cast(boxes, F32), [2]), [1, 4], 1)
        images = _images(g, x, batch_indices)
        left, top, right, bottom = g.split(_rounded(g, g.mul(corners, spatial_scale)), [1] * 4, 1)

    table, taps, filled = x, [], g.const(True, BOOL)
    for axis, low, high in ((2, top, bottom), (3, left, right)):
        size, count = dims(x)[axis], pooled_shape[axis - 2]
        numbers = np.arange(count, dtype=F32).reshape([-1, 1] if axis == 2 else [-1])
        with g.full_precision():
            length = g.div(g.op("Max", g.add(g.sub(high, low), 1), 1), count)
            start = clamp(g, g.add(g.op("Floor", g.mul(numbers, length)), low), 0, size)
            end = clamp(g, g.add(g.op("Ceil", g.mul(numbers + 1, length)), low), 0, size)
            filled = g.op("And", filled, g.op("Less", start, end))
        table, pair = _runs(g, table, axis, start, end)
        taps.append(pair)
    y = _largest(g, weighted_pixels(g, table, images, taps))
    return g.move_axis(g.where(g.unsqueeze(filled, [-1]), y, 0), -1, 1)


def _runs(
    g: Context, x: ir.Value, axis: int, start: ir.Value, end: ir.Value
) -> tuple[ir.Value, list[Tap]]:
    """The maxima of all runs of 1, 2, 4... pixels, and the two runs that cover each bin."""
    levels, offset, first, last = [x], 0, g.const(0, F32), g.const(-1, F32)
    with g.full_precision():
        length = g.sub(end, start)
    for half in (2**level for level in range(dims(x)[axis].bit_length() - 1)):
        offset += dims(levels[-1])[axis]
        halves = [g.slice(levels[-1], {axis: part}) for part in (slice(-half), slice(half, None))]
        levels.append(_largest(g, halves))
        with g.full_precision():
            fits = g.op("Greater", length, 2 * half - 1)
            first, last = g.where(fits, offset, first), g.where(fits, offset - 2 * half, last)
    with g.full_precision():
        taps = [Tap(g.add(start, first)), Tap(g.add(end, last))]
    return g.concat(levels, axis), taps


def _rounded(g: Context, x: ir.Value) -> ir.Value:
    """Round to the nearest integer, with halves going away from zero."""
    size = g.op("Abs", x)
    whole = g.op("Floor", size)
    nearest = g.where(g.op("Less", g.sub(size, whole), 0.5), whole, g.add(whole, 1))
    return g.mul(nearest, g.op("Sign", x))


def _largest(g: Context, values: Iterable[ir.Value]) -> ir.Value:
    return functools.reduce(lambda a, b: g.op("Max", a, b), values)


def _check_boxes(x: ir.Value, boxes: ir.Value, columns: int, pooled: Sequence[int]) -> None:
    if rank(x) != 4 or dims(boxes)[1:] != (columns,):
        raise Refusal(f"its boxes of shape {dims(boxes)} do not fit the shape {dims(x)}")
    if len(pooled) != 2 or min(pooled) < 1:
        raise Refusal(f"its pooled size {list(pooled)} is not two positive numbers")


def _images(g: Context, x: ir.Value, batch_indices: ir.Value) -> ir.Value:
    known, batch = constant(batch_indices), dims(x)[0]
    if known is not None and not ((known >= 0) & (known < batch)).all():
        raise Refusal(f"one of its boxes lies in no image of the batch of {batch}")
    return as_index(g, g.cast(batch_indices, F32), batch)


@rule("DeformConv")
def deform_conv(
    g: Context,
    x: ir.Value,
    weight: ir.Value,
    offset: ir.Value,
    bias: ir.Value | None = None,
    mask: ir.Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> ir.Value:
    need_rank(x, 3)
    need_rank(weight, 3, "weight")
    (batch, channels, *sizes), (filters, depth, *kernel) = dims(x), dims(weight)
    count, area = len(sizes), math.prod(kernel)
    if depth * group != channels or list(kernel_shape or kernel) != kernel or len(kernel) != count:
        raise Refusal(f"its weight of shape {dims(weight)} does not fit the shape {dims(x)}")
    pads, strides = pads or [0] * 2 * count, strides or [1] * count
    dilations = dilations or [1] * count
    out = [
        (sizes[i] + pads[i] + pads[count + i] - dilations[i] * (kernel[i] - 1) - 1) // strides[i]
        + 1
        for i in range(count)
    ]
    for name, value, each in (("offset", offset, count), ("mask", mask, 1)):
        wanted = (batch, offset_group * area * each, *out)
        if value is not None and dims(value) != wanted:
            raise Refusal(f"its {name} has the shape {dims(value)} instead of {wanted}")

    images, points = batch * offset_group, math.prod(out)
    g.reserve([2 * count, area, points], F32)
    numbers = np.indices([*kernel, *out], F32).reshape(2, count, area * points)
    places = []
    with g.full_precision():
        shifts = g.reshape(g.cast(offset, F32), [images, area, count, points])
        for i, shift in enumerate(g.split(shifts, [1] * count, 2)):
            regular = numbers[0, i] * dilations[i] + numbers[1, i] * strides[i] - pads[i]
            places.append(g.add(g.reshape(shift, [images, area * points]), regular))
    patches = sample(g, g.reshape(x, [images, channels // offset_group, *sizes]), places)
    if mask is not None:
        patches = g.mul(patches, g.reshape(mask, [images, area * points, 1]))
    patches = g.reshape(g.move_axis(patches, -1, 1), [batch, group, depth * area, points])
    y = g.op("MatMul", g.reshape(weight, [group, filters // group, depth * area]), patches)
    y = g.reshape(y, [batch, filters, *out])
    return y if bias is None else g.add(y, g.reshape(bias, [filters, *[1] * count]))
