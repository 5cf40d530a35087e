"""Non-maximum suppression. Its results have no static shape, so it runs on the host.

Each rule does all its work in one Loop over the images, so the device ends at Paddle's operands.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32, I64, Array
from ipu_bridge.dialect.values import dtype, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.frontends.paddle.emitter import Emitter
from ipu_bridge.frontends.paddle.registry import legacy, rule
from ipu_bridge.frontends.paddle.rules import box_sets
from ipu_bridge.frontends.paddle.rules.control_flow import subgraph


@rule("multiclass_nms3", "multiclass_nms")
def multiclass_nms(
    g: Emitter,
    boxes: ir.Value,
    scores: ir.Value,
    counts: ir.Value | None = None,
    *,
    score_threshold: float = 0.0,
    nms_top_k: int = -1,
    keep_top_k: int = -1,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[ir.Value, ...]:
    """Scores are [images, classes, boxes], or [boxes, classes] if each class has its own boxes."""
    _require_rectangles(g, boxes)
    box_sets.distrust_declared_rows(g)
    shares_boxes, classes = rank(scores) == 3, g.size(scores, 1)
    if not shares_boxes and counts is None:
        raise Refusal(
            "it assigns boxes to images by level-of-detail data", "Export it with rois_num."
        )

    def detections(image: ir.Value) -> list[ir.Value]:
        """`rows` gives each score's box, as an index into the boxes of the whole batch."""
        if shares_boxes or counts is None:
            own = g.op("Gather", scores, image)
            first = g.op("Mul", image, g.size(scores, 2))
            rows = g.op("Add", g.range(g.size(scores, 2)), first)
            rows = g.op("Expand", rows, g.op("Shape", own))
        else:
            mine = box_sets.places(g, g.op("Equal", box_sets.owners(g, scores, counts), image))
            own = g.transpose(g.op("Gather", scores, mine), [1, 0])
            rows = g.op("Add", g.op("Mul", mine, classes), g.unsqueeze(g.range(classes), [1]))
        table = g.op("Flatten", boxes, axis=2)
        ranked, order = _candidates(g, own, score_threshold, nms_top_k, background_label)
        rows = g.op("GatherElements", rows, order, axis=1)
        chosen = box_sets.survivors(
            g,
            g.op("Gather", table, rows),
            ranked,
            threshold=nms_threshold,
            eta=nms_eta,
            last_pixel=int(not normalized),
            limit=keep_top_k,
        )
        # Results go by class, and then by score, or by index if each class has its own boxes.
        labels = g.op("Div", chosen, g.op("Max", g.size(ranked, 1), 1))
        indices = g.op("Gather", g.reshape(rows, [-1]), chosen)
        by_index = g.op("Add", g.op("Mul", labels, g.size(table, 0)), indices)
        order = box_sets.ascending(g, chosen if shares_boxes else by_index)
        found = labels, g.op("Gather", g.reshape(ranked, [-1]), chosen), indices
        return _results(g, table, *(g.op("Gather", column, order) for column in found))

    images = g.size(scores if shares_boxes or counts is None else counts, 0)
    found, *others = box_sets.joined(g, images, _no_results(boxes), detections)
    has_index = len(g.operation.outputs) > 1 and g.operation.outputs[1] is not None
    return found if has_index else _marked_if_empty(g, found), *others


def _require_rectangles(g: Emitter, boxes: ir.Value) -> None:
    if g.known(g.size(boxes, -1)) not in ([4], None):
        raise Refusal("the overlap of polygons is not supported")


def _is_eligible(g: Emitter, scores: ir.Value, threshold: float, background: int) -> ir.Value:
    is_background = g.op("Equal", g.unsqueeze(g.range(g.size(scores, 0)), [1]), background)
    above = g.op("Greater", scores, float(np.float32(threshold)))
    return g.op("And", above, g.op("Not", is_background))


def _candidates(
    g: Emitter, scores: ir.Value, threshold: float, limit: int, background: int
) -> list[ir.Value]:
    """Each class's eligible scores in descending order, padded with -inf, and their indices."""
    eligible = _is_eligible(g, scores, threshold, background)
    ones = g.cast(eligible, I64)
    # Most boxes are eligible in no class, and need not be sorted.
    useful = box_sets.places(g, g.op("Greater", g.op("ReduceSum", ones, [0], keepdims=0), 0))
    masked = g.op("Gather", g.op("Where", eligible, scores, -np.inf), useful, axis=1)
    most = g.op("ReduceMax", g.op("ReduceSum", ones, [1], keepdims=0))
    ranked, order = g.multi("TopK", 2, masked, most if limit < 0 else g.op("Min", most, limit))
    return [ranked, g.op("Gather", useful, order)]


def _no_results(boxes: ir.Value) -> list[Array]:
    return [np.empty((0, 6), dtype(boxes)), np.empty((0, 1), I32), np.empty(0, I32)]


def _results(
    g: Emitter, table: ir.Value, labels: ir.Value, scores: ir.Value, indices: ir.Value
) -> list[ir.Value]:
    """One image's rows of label, score and box; the boxes' indices in `table`; their number."""
    columns = [g.unsqueeze(column, [1]) for column in (g.cast(labels, dtype(table)), scores)]
    rows = g.op("Concat", *columns, g.op("Gather", table, indices), axis=1)
    return [rows, g.unsqueeze(g.cast(indices, I32), [1]), box_sets.row_count(g, indices)]


def _marked_if_empty(g: Emitter, found: ir.Value) -> ir.Value:
    """The form that returns no indices gives [[-1]] when it finds nothing."""
    result = g.op(
        "If",
        g.op("Equal", g.op("Size", found), 0),
        then_branch=subgraph(g, lambda: [g.const([[-1]], dtype(found))]),
        else_branch=subgraph(g, lambda: [found]),
    )
    result.type, g.trusts_sizes = found.type, False
    return result


@rule("matrix_nms")
def matrix_nms(
    g: Emitter,
    boxes: ir.Value,
    scores: ir.Value,
    *,
    score_threshold: float = 0.0,
    nms_top_k: int = -1,
    keep_top_k: int = -1,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[ir.Value, ...]:
    """Paddle leaves the order of equal scores open. Here they go by class and then by index."""
    _require_rectangles(g, boxes)
    box_sets.distrust_declared_rows(g)

    def detections(image: ir.Value) -> list[ir.Value]:
        table, own = g.op("Flatten", boxes, axis=2), g.op("Gather", scores, image)
        eligible = _is_eligible(g, own, score_threshold, background_label)
        present = g.op("ReduceSum", g.cast(eligible, I64), [1], keepdims=0)
        present = box_sets.places(g, g.op("Greater", present, 0))

        def of_class(step: ir.Value) -> list[ir.Value]:
            label = g.op("Gather", present, step)
            indices = box_sets.places(g, g.op("Gather", eligible, label))
            candidates = g.op("Gather", g.op("Gather", own, label), indices)
            ranked, order = box_sets.best(g, candidates, nms_top_k)
            first = g.op("Mul", image, g.size(scores, 2))
            indices = g.op("Add", g.op("Gather", indices, order), first)
            sigma = gaussian_sigma if use_gaussian else None
            decay = _decay(g, g.op("Gather", table, indices), int(not normalized), sigma)
            decayed = g.op("Mul", ranked, decay)
            kept = box_sets.places(g, g.op("Greater", decayed, post_threshold))
            labels = g.op("Expand", label, g.size(kept, 0))
            return [labels, g.op("Gather", decayed, kept), g.op("Gather", indices, kept)]

        empty = [np.empty(0, I64), np.empty(0, dtype(scores)), np.empty(0, I64)]
        found = box_sets.joined(g, g.size(present, 0), empty, of_class)
        _, order = box_sets.best(g, found[1], keep_top_k)
        return _results(g, table, *(g.op("Gather", column, order) for column in found))

    return tuple(box_sets.joined(g, g.size(scores, 0), _no_results(boxes), detections))


def _decay(g: Emitter, boxes: ir.Value, last_pixel: int, sigma: float | None) -> ir.Value:
    """The factor on each box's score, for boxes in descending order. NaN lowers no score."""
    overlap, ranks = box_sets.overlaps(g, boxes, boxes, last_pixel), g.range(g.size(boxes, 0))
    is_better = g.op("Less", ranks, g.unsqueeze(ranks, [1]))

    def extreme(reduction: str, comparison: str, x: ir.Value, start: float) -> ir.Value:
        counts = g.op("And", is_better, g.op(comparison, x, start))
        return g.op(reduction, g.op("Where", counts, x, start), [1], keepdims=0)

    largest = extreme("ReduceMax", "Greater", overlap, 0)
    if sigma is None:
        factors = g.op("Div", g.op("Sub", 1, overlap), g.op("Sub", 1, largest))
    else:
        squares = g.op("Sub", g.op("Mul", largest, largest), g.op("Mul", overlap, overlap))
        factors = g.op("Exp", g.op("Mul", squares, sigma))
    return extreme("ReduceMin", "Less", factors, 1)


@rule("nms")
def nms(g: Emitter, boxes: ir.Value, *, threshold: float = 1.0) -> ir.Value:
    if threshold < 0:
        raise Refusal(f"a negative threshold, {threshold}, is not supported")
    box_sets.distrust_declared_rows(g)
    return box_sets.survivors_in_order(g, boxes, threshold, -1)


legacy("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum")
legacy("multiclass_nms multiclass_nms2", "BBoxes Scores", "Out Index", "multiclass_nms")
legacy("matrix_nms", "BBoxes Scores", "Out Index RoisNum")
legacy("nms", "Boxes", "KeepBoxesIdxs", iou_threshold="threshold")
