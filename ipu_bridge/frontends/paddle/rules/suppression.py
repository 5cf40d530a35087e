"""Non-maximum suppression. It has no static shape, so at best it converts to standard ONNX."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, F32, I32, I64, DType
from ipu_bridge.dialect.values import dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule

_CONVERTED = "multiclass_nms3"


@dataclass(frozen=True)
class _Limits:
    score: float
    overlap: float
    candidates: int  # of each class; negative for all
    kept: int  # of each image; likewise
    background: int


@rule(_CONVERTED, "multiclass_nms", "matrix_nms", "nms", "generate_proposals")
def suppress(
    g: Emitter,
    *operands: Any,  # tensors, of which the last may be omitted
    score_threshold: float = 0.0,
    nms_top_k: int = -1,
    keep_top_k: int = -1,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
    # The rest belong to the refused forms, and are named so that the refusal is reached.
    threshold: float = 0.0,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 0.0,
    pre_nms_top_n: int = 0,
    post_nms_top_n: int = 0,
    nms_thresh: float = 0.0,
    min_size: float = 0.0,
    eta: float = 0.0,
    pixel_offset: bool = False,
) -> tuple[ir.Value, ...]:
    if g.operation.type != _CONVERTED:
        raise _refusal("this form")
    boxes, scores = operands[:2]
    if rank(scores) != 3:
        raise _refusal("separate boxes for each class")
    if g.known(g.size(boxes, 2)) not in ([4], None):
        raise _refusal("polygons")
    if nms_eta < 1 and nms_threshold > 0.5:
        raise _refusal("a threshold that adapts (nms_eta)")
    if not normalized:
        raise _refusal("overlaps in whole pixels (normalized=False)")
    limits = _Limits(score_threshold, nms_threshold, nms_top_k, keep_top_k, background_label)
    return _each_image(g, boxes, scores, limits)


def _refusal(what: str) -> Refusal:
    return Refusal(
        f"the shape of its result depends on the data, and ONNX's suppression lacks {what}"
    )


def _each_image(
    g: Emitter, boxes: ir.Value, scores: ir.Value, limits: _Limits
) -> tuple[ir.Value, ...]:
    """With all the work in one Loop, the cut that `compile` advises is Paddle's own operands."""
    empty = [np.empty((0, 6), dtype(boxes)), np.empty((0, 1), I32), np.empty(0, I32)]
    image, going = _port(I64, []), _port(BOOL, [])
    so_far = [_port(part.dtype, [None, *part.shape[1:]]) for part in empty]
    outer, g.nodes = g.nodes, []
    try:
        found = zip(so_far, _detections(g, boxes, scores, image, limits), strict=True)
        outputs = [g.op("Identity", going), *(g.op("Concat", *pair, axis=0) for pair in found)]
        body = ir.Graph([image, going, *so_far], outputs, nodes=g.nodes, name="image")
    finally:
        g.nodes = outer
    results = g.multi("Loop", 3, g.scalar(g.size(scores, 0), I64), np.True_, *empty, body=body)
    for result, part in zip(results, so_far, strict=True):
        result.type = part.type
    return tuple(results)


def _port(element: DType, shape: list[int | None]) -> ir.Value:
    return ir.Value(type=ir.TensorType(ir.DataType.from_numpy(element)), shape=ir.Shape(shape))


def _detections(
    g: Emitter, boxes: ir.Value, scores: ir.Value, image: ir.Value, limits: _Limits
) -> list[ir.Value]:
    """One image's rows of label, score and box; the boxes' indices in the batch; their number."""
    classes, count = g.sizes(scores)[1:]
    boxes, scores = g.op("Gather", boxes, image), g.op("Gather", scores, image)
    is_background = g.op("Equal", g.unsqueeze(g.range(classes), [1]), limits.background)
    eligible = g.op("Where", is_background, -np.inf, g.cast(scores, F32))
    if limits.candidates >= 0:
        best, places = g.multi("TopK", 2, eligible, g.op("Min", count, limits.candidates))
        nothing = g.op("Expand", np.float32(-np.inf), g.op("Shape", eligible))
        eligible = g.op("ScatterElements", nothing, places, best, axis=1)

    # ONNX would turn an inverted box around; in Paddle it has no area.
    low, high = g.multi("Split", 2, g.cast(boxes, F32), [2, 2], axis=1)
    upright = g.op("Concat", low, g.op("Max", low, high), axis=1)
    batch = g.unsqueeze(upright, [0]), g.unsqueeze(eligible, [0])
    thresholds = np.array([limits.overlap], F32), np.array([limits.score], F32)
    chosen = g.op("Slice", g.op("NonMaxSuppression", *batch, count, *thresholds), [1], [3], [1])
    if limits.kept >= 0:
        kept = g.op("Min", g.size(chosen, 0), limits.kept)
        _, rows = g.multi("TopK", 2, g.op("GatherND", scores, chosen), kept)
        in_order, _ = g.multi("TopK", 2, rows, kept, largest=0)
        chosen = g.op("Gather", chosen, in_order)

    labels, indices = g.multi("Split", 2, chosen, [1, 1], axis=1)
    columns = [g.cast(labels, dtype(boxes)), g.unsqueeze(g.op("GatherND", scores, chosen), [1])]
    table = g.op("Concat", *columns, g.op("GatherND", boxes, indices), axis=1)
    indices = g.op("Add", indices, g.op("Mul", image, count))
    return [table, g.cast(indices, I32), g.cast(g.size(chosen, 0), I32)]


legacy(_CONVERTED, "BBoxes Scores RoisNum", "Out Index NmsRoisNum")
legacy(
    "multiclass_nms multiclass_nms2 locality_aware_nms",
    "BBoxes Scores",
    "Out Index",
    "multiclass_nms",
)
legacy("matrix_nms", "BBoxes Scores", "Out Index RoisNum")
legacy("nms", "Boxes", "KeepBoxesIdxs", iou_threshold=None)
legacy(
    "generate_proposals generate_proposals_v2",
    "Scores BboxDeltas ImShape|ImInfo Anchors Variances",
    "RpnRois RpnRoiProbs RpnRoisNum",
    "generate_proposals",
    pre_nms_topN=None,
    post_nms_topN=None,
)
