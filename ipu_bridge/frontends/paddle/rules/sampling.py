"""Operators that read an image at places given at run time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.values import dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter, Ints
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules import box_sets

_LEGACY_GRID_SAMPLE = "grid_sampler"


@rule("grid_sample", _LEGACY_GRID_SAMPLE)
def grid_sample(
    g: Emitter,
    x: ir.Value,
    grid: ir.Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> ir.Value:
    if mode == "bilinear":
        modes = {"padding_mode": padding_mode, "align_corners": int(align_corners)}
        return g.op("GridSample", x, grid, mode="linear", **modes)
    if mode != "nearest":
        raise Refusal(f"mode={mode!r} is not supported")
    centres = _nearest_centres(g, x, grid, padding_mode == "reflection", align_corners)
    padding = "zeros" if padding_mode == "zeros" else "border"
    return g.op("GridSample", x, centres, mode="nearest", padding_mode=padding)


def _nearest_centres(
    g: Emitter, x: ir.Value, grid: ir.Value, reflect: bool, align_corners: bool
) -> ir.Value:
    """Ties fall unlike ONNX's: Paddle reflects before it rounds, and Paddle 2 rounds outwards."""
    sizes = g.cast(g.vector(g.sizes(x)[:1:-1]), dtype(grid))
    span, margin = g.op("Sub", sizes, int(align_corners)), 0 if align_corners else 0.5
    at = g.op("Mul", g.op("Add", grid, 1), g.op("Mul", span, 0.5))
    if reflect:
        period = g.op("Max", g.op("Mul", span, 2), 1)
        rest = g.op("Sub", at, g.op("Mul", g.op("Floor", g.op("Div", at, period)), period))
        at = g.op("Min", rest, g.op("Sub", period, rest))
    at = g.op("Sub", at, margin)
    if g.operation.type == _LEGACY_GRID_SAMPLE:
        pixels = g.op("Mul", g.op("Floor", g.op("Add", g.op("Abs", at), 0.5)), g.op("Sign", at))
    else:
        pixels = g.op("Round", at)
    return g.op("Sub", g.op("Div", g.op("Add", g.op("Mul", pixels, 2), 1), sizes), 1)


@rule("affine_grid")
def affine_grid(
    g: Emitter, theta: ir.Value, shape: Ints, *, align_corners: bool = True
) -> ir.Value:
    """Paddle takes the batch from theta, whatever the shape says."""
    declared = g.declared()
    if declared and g.known(g.size(theta, 1)) not in ([len(declared.shape) - 2], None):
        # Paddle does this when the shape is a tensor; the rules after it would trust that rank.
        raise Refusal(
            f"Paddle recorded the wrong rank, {len(declared.shape)}, for its result",
            "Export it with out_shape as a list of numbers.",
        )
    rest = g.op("Slice", g.vector(shape), [1], [5])
    size = g.op("Concat", g.size(theta, 0), rest, axis=0)
    return g.op("AffineGrid", theta, size, align_corners=int(align_corners))


@rule("roi_align")
def roi_align(
    g: Emitter,
    x: ir.Value,
    boxes: ir.Value,
    counts: ir.Value | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> ir.Value:
    return g.op(
        "RoiAlign",
        x,
        boxes,
        _images(g, x, boxes, counts),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=float(spatial_scale),
    )


@rule("roi_pool")
def roi_pool(
    g: Emitter,
    x: ir.Value,
    boxes: ir.Value,
    counts: ir.Value | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> ir.Value:
    images = g.unsqueeze(g.cast(_images(g, x, boxes, counts), dtype(boxes)), [1])
    rois, pooled = g.op("Concat", images, boxes, axis=1), [pooled_height, pooled_width]
    return g.op("MaxRoiPool", x, rois, pooled_shape=pooled, spatial_scale=float(spatial_scale))


def _images(g: Emitter, x: ir.Value, boxes: ir.Value, counts: ir.Value | None) -> ir.Value:
    """The image that each box lies in, from the number of boxes in each image."""
    if counts is None:
        if g.known(g.size(x, 0)) != [1]:
            way_out = "Export it with boxes_num, or with a batch of 1."
            raise Refusal("it assigns boxes to images by level-of-detail data", way_out)
        return g.op("Expand", np.int64(0), g.size(boxes, 0))
    return box_sets.owners(g, boxes, counts)


@rule("deformable_conv")
def deformable_conv(
    g: Emitter,
    x: ir.Value,
    offset: ir.Value,
    weight: ir.Value,
    mask: ir.Value | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    deformable_groups: int,
    groups: int,
    im2col_step: int = 1,  # how many images Paddle works on at once
) -> ir.Value:
    if len(paddings) != rank(x) - 2:
        raise Refusal(f"paddings={list(paddings)} is not supported")
    window = {"strides": list(strides), "pads": [*paddings] * 2, "dilations": list(dilations)}
    operands = x, weight, offset, None, mask
    return g.op("DeformConv", *operands, group=groups, offset_group=deformable_groups, **window)


legacy(_LEGACY_GRID_SAMPLE, "X Grid", "Output")
legacy("affine_grid", "Theta OutputShape|@output_shape", "Output")
legacy("roi_align", "X ROIs RoisNum")
legacy("roi_pool", "X ROIs RoisNum", "Out Argmax")
legacy(
    "deformable_conv deformable_conv_v1", "Input Offset Filter Mask", "Output", "deformable_conv"
)
