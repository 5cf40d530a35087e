"""A two-stage detector's region proposals, and their division among a feature pyramid's levels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, I64
from ipu_bridge.dialect.values import dtype
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules import box_sets

_FIRST_FORM = "legacy_generate_proposals"  # an image's size is followed by its scale
_LARGEST_GROWTH = math.log(1000 / 16)


@rule("generate_proposals", _FIRST_FORM)
def generate_proposals(
    g: Emitter,
    scores: ir.Value,
    deltas: ir.Value,
    image_sizes: ir.Value,
    anchors: ir.Value,
    variances: ir.Value,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float = 1.0,
    pixel_offset: bool = True,
) -> tuple[ir.Value, ...]:
    """Paddle leaves the order of equal scores open. Here the earlier anchor comes first."""
    box_sets.distrust_declared_rows(g)
    element, last_pixel = dtype(scores), int(pixel_offset)
    limit = post_nms_top_n if post_nms_top_n > 0 else -1

    def proposals(image: ir.Value) -> list[ir.Value]:
        def by_anchor(x: ir.Value) -> ir.Value:
            return g.transpose(g.op("Gather", x, image), [1, 2, 0])

        ranked, order = box_sets.best(g, g.reshape(by_anchor(scores), [-1]), pre_nms_top_n or -1)
        coded = (by_anchor(deltas), anchors, variances)
        coded_rows = (g.op("Gather", g.reshape(x, [-1, 4]), order) for x in coded)
        size = g.cast(g.op("Gather", image_sizes, image), element)
        far = g.op("Sub", g.op("Gather", size, [1, 0, 1, 0]), last_pixel)
        boxes = g.op("Max", g.op("Min", _decoded(g, last_pixel, *coded_rows), far), 0)
        kept = box_sets.places(g, _is_large(g, boxes, size, max(min_size, 1), last_pixel))
        boxes, ranked = g.op("Gather", boxes, kept), g.op("Gather", ranked, kept)
        if nms_thresh > 0:
            if pixel_offset or (eta < 1 and nms_thresh > 0.5):
                kept = box_sets.survivors(
                    g,
                    g.unsqueeze(boxes, [0]),
                    g.unsqueeze(ranked, [0]),
                    threshold=nms_thresh,
                    eta=eta,
                    last_pixel=last_pixel,
                    limit=limit,
                )
            else:
                kept = box_sets.survivors_in_order(g, boxes, nms_thresh, limit)
            boxes, ranked = g.op("Gather", boxes, kept), g.op("Gather", ranked, kept)
        # An image without proposals gets one row of zeros.
        rows = g.op("Max", g.size(boxes, 0), 1)
        padded = [
            g.op("Slice", g.op("Concat", x, np.zeros((1, width), element), axis=0), [0], rows)
            for x, width in ((boxes, 4), (g.unsqueeze(ranked, [1]), 1))
        ]
        return [*padded, g.cast(rows, I32)]

    empty = [np.empty((0, 4), element), np.empty((0, 1), element), np.empty(0, I32)]
    return tuple(box_sets.joined(g, g.size(scores, 0), empty, proposals))


def _decoded(
    g: Emitter, last_pixel: int, deltas: ir.Value, anchors: ir.Value, variances: ir.Value
) -> ir.Value:
    low, high = box_sets.corners(g, anchors)
    size = g.op("Add", g.op("Sub", high, low), last_pixel)
    shift, growth = box_sets.corners(g, g.op("Mul", deltas, variances))
    centre = g.op("Add", g.op("Mul", shift, size), g.op("Add", low, g.op("Mul", size, 0.5)))
    half = g.op("Mul", g.op("Exp", g.op("Min", growth, _LARGEST_GROWTH)), g.op("Mul", size, 0.5))
    high = g.op("Sub", g.op("Add", centre, half), last_pixel)
    return g.op("Concat", g.op("Sub", centre, half), high, axis=1)


def _is_large(
    g: Emitter, boxes: ir.Value, image_size: ir.Value, least: float, last_pixel: int
) -> ir.Value:
    low, high = box_sets.corners(g, boxes)
    sides = g.op("Sub", high, low)
    if g.operation.type == _FIRST_FORM:
        sides = g.op("Div", sides, g.op("Gather", image_size, [2]))
    shorter = g.op("Min", *(g.op("Gather", sides, np.int64(axis), axis=1) for axis in (0, 1)))
    return g.op("GreaterOrEqual", g.op("Add", shorter, last_pixel), least)


@rule("distribute_fpn_proposals")
def distribute_fpn_proposals(
    g: Emitter,
    boxes: ir.Value,
    counts: ir.Value | None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[ir.Value], list[ir.Value] | None, ir.Value]:
    """Each level's boxes, its count for each image, and the indices that undo the division."""
    box_sets.distrust_declared_rows(g)
    scale = g.op("Div", g.op("Sqrt", box_sets.areas(g, boxes, int(pixel_offset))), refer_scale)
    scale = g.op("Add", scale, 1e-6)
    # A level is floor(log2(scale)) + refer_level. Comparing avoids the logarithm's rounding.
    starts = np.exp2(np.arange(min_level + 1, max_level + 1) - refer_level).astype(dtype(boxes))
    passed = g.op("GreaterOrEqual", g.unsqueeze(scale, [1]), starts)
    levels = g.op("ReduceSum", g.cast(passed, I64), [1], keepdims=0)
    members = [
        box_sets.places(g, g.op("Equal", levels, level))
        for level in range(max_level - min_level + 1)
    ]
    restoring = box_sets.ascending(g, g.op("Concat", *members, axis=0))
    level_counts = None
    if counts is not None:
        images = box_sets.owners(g, boxes, counts)
        level_counts = [_tally(g, g.op("Gather", images, own), counts) for own in members]
    divided = [g.op("Gather", boxes, own) for own in members]
    return divided, level_counts, g.unsqueeze(g.cast(restoring, I32), [1])


@rule("collect_fpn_proposals")
def collect_fpn_proposals(
    g: Emitter,
    boxes: Sequence[ir.Value],
    scores: Sequence[ir.Value],
    counts: Sequence[ir.Value] | None,
    *,
    post_nms_topn: int,
) -> tuple[ir.Value, ir.Value]:
    """The best boxes of the whole batch, by image. Of equal scores, the later comes first."""
    if not counts:
        raise Refusal(
            "it assigns boxes to images by level-of-detail data",
            "Export it with rois_num_per_level.",
        )
    box_sets.distrust_declared_rows(g)

    def backwards(parts: Sequence[ir.Value]) -> ir.Value:
        return g.op("Slice", g.op("Concat", *parts, axis=0), [-1], [np.iinfo(I64).min], [0], [-1])

    images = backwards([box_sets.owners(g, *level) for level in zip(boxes, counts, strict=True)])
    _, chosen = box_sets.best(g, g.reshape(backwards(scores), [-1]), post_nms_topn)
    images = g.op("Gather", images, chosen)
    chosen = g.op("Gather", chosen, box_sets.ascending(g, images))
    return g.op("Gather", backwards(boxes), chosen), _tally(g, images, counts[0])


def _tally(g: Emitter, images: ir.Value, counts: ir.Value) -> ir.Value:
    """How often each image occurs. `counts` has an element for each."""
    matches = g.op("Equal", g.unsqueeze(g.range(g.size(counts, 0)), [1]), images)
    return g.op("ReduceSum", g.cast(matches, I32), [1], keepdims=0)


for _name, _sizes, _rule in (
    ("generate_proposals", "ImInfo", _FIRST_FORM),
    ("generate_proposals_v2", "ImShape", "generate_proposals"),
):
    legacy(
        _name,
        f"Scores BboxDeltas {_sizes} Anchors Variances",
        "RpnRois RpnRoiProbs RpnRoisNum",
        _rule,
        pre_nms_topN="pre_nms_top_n",
        post_nms_topN="post_nms_top_n",
    )
legacy(
    "distribute_fpn_proposals", "FpnRois RoisNum", "MultiFpnRois* MultiLevelRoIsNum* RestoreIndex"
)
legacy(
    "collect_fpn_proposals",
    "MultiLevelRois* MultiLevelScores* MultiLevelRoIsNum*",
    "FpnRois RoisNum",
    post_nms_topN="post_nms_topn",
)
