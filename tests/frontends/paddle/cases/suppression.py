from functools import partial

import numpy as np
import paddle
from paddle.vision import ops

from . import LEGACY, case, floats, operator

BOXES = np.sort(floats(3, 30, 2, 2, low=0, high=9), axis=2).reshape(3, 30, 4)
BOXES[:, :3] = BOXES[:, 3:6][..., [2, 1, 0, 3]]  # inverted
BOXES[:, 6:10, ::2] = 9  # clipped to lines, which touch
DISTINCT = floats(3, 4, 30, low=0, high=1)
DISTINCT[1] = 0  # an image with nothing in it
SCORES = DISTINCT.round(1)  # with ties
DEFAULTS = {
    "score_threshold": 0.2,
    "nms_top_k": -1,
    "keep_top_k": -1,
    "nms_threshold": 0.3,
    "normalized": True,
    "nms_eta": 1.0,
    "background_label": -1,
}
RESULTS = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}


def multiclass(boxes, scores, counts=None, **changes):
    attrs = DEFAULTS | changes
    if not LEGACY:
        return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *attrs.values())
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    return operator("multiclass_nms3", inputs, RESULTS, **attrs)


def older(op_type, results, boxes, scores, **changes):
    outputs = dict(list(RESULTS.items())[:results])
    return operator(op_type, {"BBoxes": boxes, "Scores": scores}, outputs, **DEFAULTS | changes)


def matrix(boxes, scores, threshold=0.2, after=0.1, candidates=-1, kept=-1, **options):
    limits = threshold, after, candidates, kept
    return ops.matrix_nms(boxes, scores, *limits, return_index=True, **options)


def of_classes(boxes, scores, **changes):
    """Each of four classes has its own boxes, and the second of three images has none."""
    return multiclass(boxes, scores, paddle.assign(np.int32([13, 0, 7])), **changes)


hosted = partial(case, refused=True)
for name, changes in {
    "all": {},
    "limited": {"nms_top_k": 7, "keep_top_k": 9, "background_label": 1},
    "pixels": {"nms_top_k": 1000, "keep_top_k": 100, "normalized": False},
    "adaptive": {"nms_threshold": 0.9, "nms_eta": 0.8},
    "none": {"score_threshold": 2.0, "keep_top_k": 5},
}.items():
    hosted(name, partial(multiclass, **changes), BOXES, SCORES)
    own = BOXES.reshape(-1, 4)[:80].reshape(20, 4, 4), SCORES[0, :, :20].T.copy()
    hosted(f"own_boxes_{name}", partial(of_classes, **changes), *own, free=())

for name, function in {
    "first": partial(older, "multiclass_nms", 1),
    "first_none": partial(older, "multiclass_nms", 1, score_threshold=2.0),
    "second": partial(older, "multiclass_nms2", 2),
}.items():
    hosted(name, function, BOXES, SCORES, pir=False, free=())

for name, options in {
    "linear": {"background_label": -1},
    "gaussian": {"use_gaussian": True, "normalized": False, "candidates": 9, "kept": 12},
    "none": {"after": 2.0},
}.items():
    hosted(f"matrix_{name}", partial(matrix, **options), BOXES, DISTINCT)

hosted("plain", lambda boxes: ops.nms(boxes, 0.2), BOXES[0])
hosted("scored", lambda boxes, scores: ops.nms(boxes, 0.2, scores), BOXES[0], DISTINCT[0, 0])
