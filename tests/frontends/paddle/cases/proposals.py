from functools import partial

import numpy as np
import paddle
from paddle.vision import ops

from . import LEGACY, case, floats, operator

ANCHORS = np.sort(floats(4, 5, 3, 2, 2, low=0, high=30), axis=3).reshape(4, 5, 3, 4)
SPREADS = floats(4, 5, 3, 4, low=0.1, high=0.5)
SCORES, DELTAS = floats(3, 3, 4, 5, low=0, high=1), floats(3, 12, 4, 5)
DELTAS[0, 2] = 40  # beyond the largest growth
SIZES = np.float32([[28, 24, 2], [1, 1, 1], [20, 30, 0.5]])  # the second is too small for any box
BOXES = np.sort(floats(12, 2, 2, low=0, high=32), axis=1).reshape(12, 4)
BOXES[:3] = [[0, 0, 8, 8], [9, 9, 3, 12], [0, 0, 16, 16]]  # on a level's edge, and inverted
COUNTS = np.int32([5, 1, 6])


def proposals(scores, deltas, sizes, limits, **options):
    priors = paddle.assign(ANCHORS), paddle.assign(SPREADS)
    return ops.generate_proposals(
        scores, deltas, sizes, *priors, *limits, return_rois_num=True, **options
    )


def first_form(scores, deltas, sizes):
    inputs = {"Scores": scores, "BboxDeltas": deltas, "ImInfo": sizes}
    inputs |= {"Anchors": paddle.assign(ANCHORS), "Variances": paddle.assign(SPREADS)}
    outputs = {"RpnRois": "float32", "RpnRoiProbs": "float32", "RpnRoisNum": "int32"}
    limits = {"pre_nms_topN": 40, "post_nms_topN": 20, "nms_thresh": 0.5, "min_size": 4.0}
    return operator("generate_proposals", inputs, outputs, **limits, eta=1.0)


def pooled_by_level(x, boxes, counts, pixel_offset):
    """The highest level gets no box."""
    levels, restoring, numbers = ops.distribute_fpn_proposals(
        boxes, 2, 6, 4, 16, pixel_offset, counts
    )
    pairs = list(zip(levels, numbers, strict=True))
    pooled = [ops.roi_align(x, *level, 2, 0.25, 2, False) for level in pairs]
    largest = [ops.roi_pool(x, *level, 2, 0.25) for level in pairs]
    return levels, restoring, numbers, paddle.concat(pooled), paddle.concat(largest)


def collected(boxes, scores, limit):
    counts = [paddle.assign(np.int32(level)) for level in ([3, 4], [3, 2])]
    levels = [boxes[:7], boxes[7:]], [scores[:7], scores[7:]], counts
    if not LEGACY:
        return paddle._C_ops.collect_fpn_proposals(*levels, limit)
    slots = "MultiLevelRois", "MultiLevelScores", "MultiLevelRoIsNum"
    inputs = dict(zip(slots, levels, strict=True))
    outputs = {"FpnRois": "float32", "RoisNum": "int32"}
    return operator("collect_fpn_proposals", inputs, outputs, post_nms_topN=limit)


hosted = partial(case, refused=True)
for name, options in {
    "limited": {"limits": (30, 8), "min_size": 3.0},
    "all": {"limits": (0, 0), "min_size": 2.0},
    "pixels": {"limits": (50, 100), "min_size": 2.0, "pixel_offset": True},
    "adaptive": {"limits": (100, 100), "nms_thresh": 0.9, "eta": 0.9},
    "unsuppressed": {"limits": (100, 5), "nms_thresh": 0.0},
}.items():
    hosted(name, partial(proposals, **options), SCORES, DELTAS, SIZES[:, :2].copy())
hosted("first_form", first_form, SCORES, DELTAS, SIZES, pir=False)
for offset in (False, True):
    function = partial(pooled_by_level, pixel_offset=offset)
    hosted(f"levels_{offset}", function, floats(3, 2, 8, 8), BOXES, COUNTS)
for limit in (8, 50):
    tied = floats(12, 1, low=0, high=1).round(1)
    case(f"collected_{limit}", partial(collected, limit=limit), BOXES, tied, free=())


def pooled_without_area(x):
    """Such as the row of zeros that stands for no proposal."""
    boxes = paddle.assign(np.float32([[0, 0, 0, 0], [4, 2, 4, 9], [1, 2, 9, 9]]))
    counts = paddle.assign(np.int32([3]))
    return ops.roi_align(x, boxes, counts, 2, 0.5, sampling_ratio=2, aligned=True)


case("without_area", pooled_without_area, floats(1, 2, 8, 8), free=())
