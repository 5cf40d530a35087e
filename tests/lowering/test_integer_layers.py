"""Products and convolutions of 8-bit operands are exact."""

import numpy as np
import pytest

from tests.support import Const, assert_matches, check_op, one_node, onnx_reference

U8, I8 = np.uint8, np.int8


def levels(*shape, dtype=U8, low=0):
    return np.random.default_rng(shape).integers(low, 256, shape).astype(dtype)


def scales(*shape):
    return np.asarray(np.random.default_rng(shape).uniform(0.01, 0.02, shape), np.float32)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sums_beyond_what_float32_holds(precision):
    model, feeds = one_node("MatMulInteger", levels(2, 3, 1500, low=200), levels(1500, 8, low=200))
    assert_matches(model, feeds, reference=onnx_reference, precision=precision)


def test_zero_points_by_row_and_column():
    a, b, rows, columns = levels(3, 3), levels(3, 4, dtype=I8), levels(3), levels(4, dtype=I8)
    y = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    check_op("MatMulInteger", a, b, rows, columns, reference=lambda *_: [y])


@pytest.mark.parametrize(
    ("x", "weight", "attrs"),
    [
        ((2, 140, 5, 5), (4, 70, 3, 3), {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}),
        ((1, 2, 700), (3, 2, 600), {"auto_pad": "SAME_UPPER"}),
        ((1, 3, 7, 7), (2, 3, 2, 2), {"dilations": [2, 3]}),
    ],
)
def test_conv_integer(x, weight, attrs):
    operands = levels(*x, low=200), Const(levels(*weight, low=200)), U8(3), Const(U8(1))
    check_op("ConvInteger", *operands, **attrs)


def test_quantized_conv_by_channel_with_bias():
    x = levels(2, 3, 6, 6), Const(scales()), Const(U8(120))
    weight = map(Const, (levels(4, 3, 3, 3), scales(4), np.full(4, 128, U8)))
    bias = Const(np.array([-9000, 0, 500, 30000], np.int32))
    check_op("QLinearConv", *x, *weight, Const(0.07), Const(U8(100)), bias, pads=[1] * 4)


def test_quantized_matmul_by_column():
    a = levels(2, 5, 16), Const(scales()), Const(U8(120))
    b = map(Const, (levels(16, 4), scales(4), levels(4)))
    check_op("QLinearMatMul", *a, *b, Const(0.07), Const(U8(100)))
