"""A detector's boxes: priors, and their coding."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import DType
from ipu_bridge.dialect.values import dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule


@rule("yolo_box")
def yolo_box(
    g: Emitter,
    x: ir.Value,
    image_sizes: ir.Value,
    *,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[ir.Value, ir.Value]:
    element, count = dtype(x), len(anchors) // 2
    cells, extent = _cells(g, x, element), _extent(g, x, element)

    def by_anchor(y: ir.Value, fields: int) -> ir.Value:
        y = g.reshape(y, [0, count, fields, *g.sizes(x)[2:]])
        return g.transpose(y, [0, 1, 3, 4, 2])

    first = count * iou_aware  # the predicted overlaps come before all else
    fields = by_anchor(g.op("Slice", x, [first], [first + count * (5 + class_num)], [1]), -1)
    shift, growth, logit, classes = g.multi("Split", 4, fields, [2, 2, 1, class_num], axis=-1)
    confidence = g.op("Sigmoid", logit)
    if iou_aware:
        overlap = g.op("Sigmoid", by_anchor(g.op("Slice", x, [0], [count], [1]), 1))
        confidence = g.op("Pow", confidence, 1 - iou_aware_factor)
        confidence = g.op("Mul", confidence, g.op("Pow", overlap, iou_aware_factor))

    image = g.unsqueeze(g.cast(g.op("Gather", image_sizes, [1, 0], axis=1), element), [1, 2, 3])
    cell = g.op("Div", image, extent)
    shift = g.op("Sub", g.op("Mul", g.op("Sigmoid", shift), scale_x_y), (scale_x_y - 1) / 2)
    centre = g.op("Mul", g.op("Add", cells, shift), cell)
    halves = (np.reshape(anchors, (count, 1, 1, 2)) / (2 * downsample_ratio)).astype(element)
    half = g.op("Mul", g.op("Exp", growth), g.op("Mul", halves, cell))
    low, high = g.op("Sub", centre, half), g.op("Add", centre, half)
    if clip_bbox:
        low, high = g.op("Max", low, 0), g.op("Min", high, g.op("Sub", image, 1))

    doubtful = g.op("Less", confidence, conf_thresh)
    boxes = g.op("Where", doubtful, 0, g.op("Concat", low, high, axis=-1))
    scores = g.op("Where", doubtful, 0, g.op("Mul", confidence, g.op("Sigmoid", classes)))
    return g.reshape(boxes, [0, -1, 4]), g.reshape(scores, [0, -1, class_num])


@rule("prior_box")
def prior_box(
    g: Emitter,
    x: ir.Value,
    image: ir.Value,
    *,
    min_sizes: Sequence[float],
    variances: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[ir.Value, ir.Value]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = []
    for index, side in enumerate(min_sizes):
        own = [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            larger = math.sqrt(side * max_sizes[index])
            own.insert(1 if min_max_aspect_ratios_order else len(own), (larger, larger))
        sides += own

    element = dtype(x)
    whole = _extent(g, image, element)
    if step_w and step_h:
        step = g.const([step_w, step_h], element)
    else:
        step = g.op("Div", whole, _extent(g, x, element))
    centres = g.unsqueeze(g.op("Mul", g.op("Add", _cells(g, x, element), offset), step), [2])
    halves = np.array(sides, element) / 2
    corners = [g.op("Div", g.op(side, centres, halves), whole) for side in ("Sub", "Add")]
    boxes = g.op("Concat", *corners, axis=-1)
    spread = g.op("Expand", np.array(variances, element), g.op("Shape", boxes))
    return g.op("Clip", boxes, 0, 1) if clip else boxes, spread


def _extent(g: Emitter, x: ir.Value, element: DType) -> ir.Value:
    """Width and height."""
    return g.cast(g.vector([g.size(x, 3), g.size(x, 2)]), element)


def _cells(g: Emitter, x: ir.Value, element: DType) -> ir.Value:
    """Each cell's column and row, as [height, width, 2]."""
    rows, columns = (g.cast(g.range(size), element) for size in g.sizes(x)[2:])
    across = g.op("Mul", g.unsqueeze(columns, [1]), np.array([1, 0], element))
    return g.op("Add", across, g.op("Mul", g.unsqueeze(rows, [1, 2]), np.array([0, 1], element)))


@rule("box_coder")
def box_coder(
    g: Emitter,
    priors: ir.Value,
    variances: ir.Value | None,
    targets: ir.Value,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> ir.Value:
    ranks = {"encode_center_size": 2, "decode_center_size": 3}
    if rank(targets) != ranks.get(code_type):
        raise Refusal(f"code_type={code_type!r} is not supported on rank {rank(targets)}")
    encodes, last_pixel = code_type == "encode_center_size", int(not box_normalized)
    if axis and not encodes:
        priors, variances = g.unsqueeze(priors, [1]), variances and g.unsqueeze(variances, [1])
    spread = variances or g.const(variance or 1, dtype(targets))

    def pairs(boxes: ir.Value) -> list[ir.Value]:
        return g.multi("Split", 2, boxes, [2, 2], axis=-1)

    low, high = pairs(priors)
    size = g.op("Add", g.op("Sub", high, low), last_pixel)
    centre = g.op("Add", low, g.op("Mul", size, 0.5))
    if encodes:
        low, high = pairs(g.unsqueeze(targets, [1]))
        # Unlike a prior's centre, a target's does not count the last pixel.
        shift = g.op("Div", g.op("Sub", g.op("Mul", g.op("Add", low, high), 0.5), centre), size)
        ratio = g.op("Div", g.op("Add", g.op("Sub", high, low), last_pixel), size)
        return g.op("Div", g.op("Concat", shift, g.op("Log", g.op("Abs", ratio)), axis=-1), spread)
    shift, growth = pairs(g.op("Mul", targets, spread))
    centre = g.op("Add", g.op("Mul", shift, size), centre)
    half = g.op("Mul", g.op("Exp", growth), g.op("Mul", size, 0.5))
    high = g.op("Sub", g.op("Add", centre, half), last_pixel)
    return g.op("Concat", g.op("Sub", centre, half), high, axis=-1)


legacy("yolo_box", "X ImgSize", "Boxes Scores")
legacy("prior_box", "Input Image", "Boxes Variances")
legacy("box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox")
