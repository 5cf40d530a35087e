import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import Const, check_op, lowered_ops, normal, onnx_reference

X = normal(1, 2, 5, 6)
TRANSFORMATIONS = st.sampled_from(
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
SCALES = st.lists(st.sampled_from([0.4, 0.5, 1.0, 1.5, 2.0, 3.0]), min_size=2, max_size=2)
SIZES = st.lists(st.integers(1, 13), min_size=2, max_size=2)
TARGETS = SCALES.map(lambda s: [Const([1.0, 1.0, *s])]) | SIZES.map(
    lambda s: [None, Const([1, 2, *s])]
)
ROUNDINGS = st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])


@given(TARGETS, TRANSFORMATIONS, ROUNDINGS)
def test_nearest(target, transformation, rounding):
    modes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    check_op("Resize", X, None, *target, **modes)


@given(TARGETS, TRANSFORMATIONS, st.sampled_from(["linear", "cubic"]), st.booleans())
def test_interpolation(target, transformation, mode, exclude_outside):
    modes = {"coordinate_transformation_mode": transformation, "mode": mode}
    outside = int(exclude_outside and mode == "cubic")
    check_op("Resize", X, None, *target, exclude_outside=outside, **modes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialias(mode):
    target = Const([1, 2, 2, 4])
    check_op("Resize", X, None, None, target, mode=mode, antialias=1, reference=onnx_reference)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(policy):
    check_op("Resize", X, None, None, Const([9, 4]), axes=[3, 2], keep_aspect_ratio_policy=policy)


def test_crop_fills_what_lies_outside():
    roi, sizes = Const([0.0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8]), Const([1, 2, 4, 4])
    modes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    check_op("Resize", X, roi, None, sizes, extrapolation_value=7.0, **modes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets(mode):
    check_op("Upsample", X, scales=[1.0, 1, 2, 1.5], mode=mode, opset=7)
    check_op("Upsample", X, Const([1.0, 1, 2, 1.5]), mode=mode, opset=9)
    check_op("Resize", X, Const([1.0, 1, 0.6, 1.5]), mode=mode, opset=10)


def test_integers_are_moved_exactly():
    x = np.arange(6, dtype=np.int32).reshape(1, 1, 2, 3) + 2**30
    check_op("Resize", x, None, Const([1.0, 1, 2, 2]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_plain_doubling_is_one_operator(mode):
    model = check_op("Resize", X, None, Const([1.0, 1, 2, 2]), mode=mode)
    assert lowered_ops(model) == ["Resize"]
