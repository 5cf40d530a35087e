"""Convolutions and pools, across their attributes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_bridge
from tests.support import Const, check_op, normal, one_node


@st.composite
def windows(draw, dilated=True):
    """The spatial shape of an input, and attributes that fit it."""
    count = draw(st.integers(1, 3))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(count)]

    kernel = each(1, 3)
    attrs = {"kernel_shape": kernel, "strides": each(1, 3)}
    if draw(st.booleans()):
        attrs["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
        if dilated:
            attrs["dilations"] = each(1, 2)
    else:
        attrs["auto_pad"] = draw(st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER"]))
        attrs["strides"] = list(map(min, attrs["strides"], kernel))
    return each(5, 7), attrs


@given(windows(), st.sampled_from([1, 2]), st.booleans())
def test_conv(window, group, has_bias):
    sizes, attrs = window
    weight = Const(normal(6, 4 // group, *attrs["kernel_shape"]))
    check_op("Conv", normal(2, 4, *sizes), weight, *[normal(6)] * has_bias, group=group, **attrs)


@given(windows(), st.sampled_from([1, 2]), st.booleans())
def test_conv_transpose(window, group, grows):
    sizes, attrs = window
    if grows and "pads" in attrs:
        attrs["output_padding"] = [stride - 1 for stride in attrs["strides"]]
    weight = Const(normal(4, 3, *attrs["kernel_shape"]))
    check_op("ConvTranspose", normal(2, 4, *sizes), weight, normal(3 * group), group=group, **attrs)


@pytest.mark.parametrize("shape", [[8, 8], [9, 10], [10, 10]])
def test_conv_transpose_to_a_given_shape(shape):
    weight = Const(normal(2, 2, 3, 3))
    check_op("ConvTranspose", normal(1, 2, 4, 4), weight, strides=[2, 2], output_shape=shape)


@given(windows(), st.booleans(), st.sampled_from([1, 2]))
def test_max_pool(window, ceil_mode, outputs):
    sizes, attrs = window
    attrs["ceil_mode"] = int(ceil_mode and "pads" in attrs)
    check_op("MaxPool", normal(2, 3, *sizes) - 3, outputs=outputs, **attrs)


@given(windows(), st.booleans(), st.booleans())
def test_average_pool(window, ceil_mode, padding_counts):
    sizes, attrs = window
    attrs["ceil_mode"] = int(ceil_mode and "pads" in attrs)
    attrs["count_include_pad"] = int(padding_counts)
    if padding_counts and attrs["ceil_mode"] and _dilated_window_overhangs(sizes, **attrs):
        with pytest.raises(ipu_bridge.CompileError, match="reaches past the padding"):
            check_op("AveragePool", normal(2, 3, *sizes), **attrs)
    else:
        check_op("AveragePool", normal(2, 3, *sizes), **attrs)


def _dilated_window_overhangs(sizes, kernel_shape, strides, dilations, pads, **_):
    for axis, size in enumerate(sizes):
        before, after = pads[axis :: len(sizes)]
        room = before + size + after - (kernel_shape[axis] - 1) * dilations[axis] - 1
        last_start = room + -room % strides[axis]
        if min(dilations[axis], kernel_shape[axis]) > 1 and room < last_start < before + size:
            return True
    return False


@given(windows(), st.integers(1, 3))
def test_lp_pool(window, p):
    sizes, attrs = window
    check_op("LpPool", normal(2, 3, *sizes), p=p, **attrs)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op_type):
    check_op(op_type, normal(2, 3, 4, 5))


def test_max_pool_of_bytes():
    check_op(
        "MaxPool", (normal(1, 2, 5, 5) * 40).astype(np.int8), kernel_shape=[2, 2], pads=[1] * 4
    )


def test_max_unpool():
    indices = np.array([[[[5, 7], [13, 14]]]])
    check_op("MaxUnpool", normal(1, 1, 2, 2), indices, kernel_shape=[2, 2], strides=[2, 2])


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_a_pool_keeps_a_window_that_passes_its_input_by_less_than_a_stride(op_type):
    check_op(op_type, normal(1, 2, 2, 6), kernel_shape=[3, 2], strides=[3, 2])


def test_a_window_larger_than_its_input_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match="larger than the input"):
        ipu_bridge.compile(one_node("MaxPool", normal(1, 1, 2, 2), kernel_shape=[3, 3])[0])
