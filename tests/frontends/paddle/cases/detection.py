import itertools

import numpy as np
from paddle.vision import ops

from . import case, floats

ANCHORS = [10, 13, 16, 30, 33, 23]
SIZES = np.int32([[96, 160], [75, 41]])
PRIORS = np.sort(floats(5, 2, 2, low=0, high=9), axis=1).reshape(5, 4)
SPREADS = floats(5, 4, low=0.1, high=0.5)


def yolo(x, sizes, **options):
    return ops.yolo_box(x, sizes, ANCHORS, 2, 0.4, 32, **options)


def priors(x, image):
    sizes = {
        "min_sizes": [4.0, 9.0],
        "max_sizes": [8.0, 15.0],
        "aspect_ratios": [2.0, 1.0, 0.5, 3.0],
    }
    return [
        ops.prior_box(x, image, [5.0]),
        ops.prior_box(x, image, **sizes, flip=True, clip=True, steps=[0.0, 3.0]),
        ops.prior_box(
            x, image, **sizes, steps=[5.0, 3.0], offset=0.2, min_max_aspect_ratios_order=True
        ),
    ]


def coded(code_type, axis):
    def function(boxes, spreads, targets):
        options = itertools.product((spreads, [0.1, 0.2, 0.3, 0.4]), (False, True))
        return [ops.box_coder(boxes, s, targets, code_type, n, axis) for s, n in options]

    return function


case("yolo", yolo, floats(2, 21, 3, 5), SIZES, free=(0, 2, 3))
case("yolo_scaled", lambda *a: yolo(*a, clip_bbox=False, scale_x_y=1.2), floats(2, 21, 3, 5), SIZES)
case(
    "yolo_overlap",
    lambda *a: yolo(*a, iou_aware=True, iou_aware_factor=0.3),
    floats(2, 24, 3, 5),
    SIZES,
)
case("priors", priors, floats(1, 2, 3, 5), floats(1, 3, 20, 30), free=(0, 2, 3))
case("encode", coded("encode_center_size", 0), PRIORS, SPREADS, floats(3, 4, low=0, high=9))
case("decode", coded("decode_center_size", 0), PRIORS, SPREADS, floats(3, 5, 4))
case("decode_rows", coded("decode_center_size", 1), PRIORS, SPREADS, floats(5, 3, 4))
