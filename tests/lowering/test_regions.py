import numpy as np
import pytest

import ipu_bridge
from tests.support import Const, assert_close, assert_matches, check_op, normal, one_node

X = normal(2, 3, 9, 16)
# Ordinary, tiny, empty, inverted, overhanging, outside, far larger than the image, and on halves.
ODD = [[1, 2, 12, 8], [3.1, 3.2, 3.4, 3.3], [4, 4, 4, 4], [9, 7, 2, 1], [-5, -3, 21, 13]]
ODD += [[40, 40, 50, 50], [-91.3, -70.1, 120.2, 88.4], [-0.5, 0.5, 8.5, 2.5], [0, 0, 15, 8]]
RANDOM = np.sort(normal(30, 2, 2) * 6 + 6, axis=1).reshape(-1, 4)
BOXES = np.float32([*ODD, *RANDOM])
IMAGES = np.arange(len(BOXES)) % 2
ROIS = np.float32(np.column_stack([IMAGES, BOXES]))
POOLED = {"output_height": 3, "output_width": 2}


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 1, 3])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_roi_align(mode, ratio, transformation, scale):
    boxes = Const(BOXES) if (mode, ratio) == ("max", 0) else BOXES
    attrs = {"mode": mode, "sampling_ratio": ratio, "spatial_scale": scale, **POOLED}
    check_op("RoiAlign", X, boxes, IMAGES, coordinate_transformation_mode=transformation, **attrs)


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_before_opset_16_and_on_one_row(ratio):
    check_op("RoiAlign", X, BOXES, IMAGES, opset=10, sampling_ratio=ratio, **POOLED)
    check_op("RoiAlign", X[:1, :, :1], BOXES, IMAGES * 0, sampling_ratio=ratio)


def test_an_adaptive_maximum_over_unknown_boxes_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match="positive sampling_ratio"):
        check_op("RoiAlign", X, BOXES, IMAGES, mode="max")


def test_a_box_in_no_image_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match="no image of the batch of 2"):
        check_op("RoiAlign", X, BOXES, Const(IMAGES + 1))


@pytest.mark.parametrize("pooled", [(1, 1), (3, 2), (7, 7)])
@pytest.mark.parametrize("scale", [1.0, 0.3])
@pytest.mark.parametrize("x", [X, X[:, :, :1] - 9])
def test_max_roi_pool(x, pooled, scale):
    check_op("MaxRoiPool", x, ROIS, pooled_shape=pooled, spatial_scale=scale)


@pytest.mark.parametrize("wild", [np.nan, np.inf, -1e30])
@pytest.mark.parametrize("ratio", [0, 2, None])
def test_a_wild_box_spoils_only_its_own_result(wild, ratio):
    if ratio is None:
        model, feeds = one_node("MaxRoiPool", X, ROIS.copy(), pooled_shape=[2, 2])
    else:
        model, feeds = one_node("RoiAlign", X, BOXES.copy(), IMAGES, sampling_ratio=ratio)
    compiled = assert_matches(model, feeds)
    expected = compiled.run(feeds)["y0"][2:].copy()
    feeds["x1"][0], feeds["x1"][1, -1] = wild, wild
    assert_close(compiled.run(feeds)["y0"][2:], expected)


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv(group, offset_group, masked):
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    operands = [normal(2, 6, 7, 6), Const(normal(4, 6 // group, 3, 2))]
    operands += [2 * normal(2, offset_group * 12, 4, 5)]
    operands += [Const(normal(4)), normal(2, offset_group * 6, 4, 5)] * masked
    check_op("DeformConv", *operands, group=group, offset_group=offset_group, **window)


@pytest.mark.parametrize("count", [1, 3])
def test_whole_offsets_shift_a_convolution_of_any_rank(count):
    x, weight = normal(1, 2, *[4] * count), normal(3, 2, *[2] * count)
    offset = np.zeros((1, count * 2**count, *[3] * count), np.float32)
    offset[:, ::count] = 1
    shifted = np.concatenate([x[:, :, 1:], 0 * x[:, :, :1]], 2)
    conv, conv_feeds = one_node("Conv", shifted, weight)
    expected = ipu_bridge.compile(conv).run(conv_feeds)["y0"]
    assert_matches(*one_node("DeformConv", x, weight, offset), reference=lambda *_: [expected])


WIDE = normal(1, 2, 3, 3001)
FAR = np.float32([[2900.3, 0.2, 2907.9, 2.1], [2049.2, 0, 2051.1, 2]])


@pytest.mark.parametrize(
    "node",
    [
        one_node("RoiAlign", WIDE, FAR, np.int64([0, 0]), **POOLED),
        one_node("RoiAlign", WIDE, FAR, np.int64([0, 0]), sampling_ratio=2, **POOLED),
        one_node("MaxRoiPool", WIDE, np.pad(FAR, [(0, 0), (1, 0)]), pooled_shape=[2, 4]),
        one_node("DeformConv", WIDE, Const(normal(2, 2, 3, 1)), normal(1, 6, 1, 3001)),
    ],
)
def test_half_precision_keeps_coordinates_in_a_wide_image(node):
    assert_matches(*node, tolerance=4e-3, precision="fp16")
