import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.vision import ops

from . import case, floats

X = floats(2, 4, 5, 8)
HALVES = np.float32([np.mgrid[-20:21, -20:21].T / 8] * 2)
BOXES = np.float32(
    [[1, 1, 12, 8], [3.1, 3.2, 3.4, 3.3], [-5, -3, 21, 13], [1, 3, 9, 5], [40, 40, 50, 50]]
)


def sampled(x, grid):
    options = itertools.product(
        ("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True)
    )
    return [F.grid_sample(x, grid, *chosen) for chosen in options]


def transformed(theta, x):
    return F.grid_sample(x, F.affine_grid(theta, paddle.shape(x).astype("int32")))


def pooled(x, boxes, counts):
    options = itertools.product((-1, 2), (False, True))
    aligned = [ops.roi_align(x, boxes, counts, (3, 2), 0.5, *chosen) for chosen in options]
    return [*aligned, ops.roi_pool(x, boxes, counts, (3, 2), 0.5)]


def deformed(x, offset, mask):
    window = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
    layer = ops.DeformConv2D(4, 6, (3, 2), deformable_groups=2, groups=2, **window)
    return [layer(x, offset), layer(x, offset, mask)]


case("grid_sample", sampled, X, 2 * floats(2, 3, 4, 2), free=(0, 2))
case("ties", sampled, X, HALVES)
VOLUME, POINTS = floats(2, 2, 3, 4, 5), floats(2, 4, 3, 2, 3)
case("volume", sampled, VOLUME, POINTS, legacy=False)
# Paddle 2's CPU kernel loses a volume's nearest pixel just outside it; Paddle 3 finds it.
case("volume_off_the_rim", sampled, VOLUME, np.where(abs(POINTS) < 1.6, POINTS * 0.4, POINTS))
case(
    "affine", lambda t: [F.affine_grid(t, [2, 3, 4, 5], c) for c in (False, True)], floats(2, 2, 3)
)
case("affine_volume", lambda t: F.affine_grid(t, [2, 1, 3, 4, 5]), floats(2, 3, 4))
case("affine_computed", transformed, floats(2, 3, 4), VOLUME)
case("regions", pooled, floats(3, 2, 5, 8), BOXES, np.int32([2, 0, 3]))
case("deformable", deformed, X, 2 * floats(2, 24, 3, 10), floats(2, 12, 3, 10))
