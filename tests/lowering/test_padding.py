import numpy as np
import pytest

import ipu_bridge
from tests.support import Const, check_op, normal, one_node

MODES = ["constant", "edge", "reflect", "wrap"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(10))
def test_pad_crops_then_pads(mode, seed):
    pads = np.random.default_rng(seed).integers(-1, 8 if seed % 2 else 3, (2, 2))
    x = normal(3, 2, 4)
    (top, left), (bottom, right) = np.maximum(-pads, 0)
    widths = np.maximum(pads, 0).T
    expected = np.pad(
        x[top : 3 - bottom, :, left : 4 - right], [widths[0], (0, 0), widths[1]], mode
    )
    operands = (x, Const(pads.ravel()), None, Const([0, -1]))
    check_op("Pad", *operands, mode=mode, reference=lambda *_: [expected])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float16", "int64", "int16", "uint8", "bool"])
def test_pad_at_each_dtype(mode, dtype):
    x = abs(normal(2, 3) * 3).round().astype(dtype)
    expected = np.pad(x, [(1, 0), (2, 5)], mode)
    check_op("Pad", x, Const([1, 2, 0, 5]), mode=mode, reference=lambda *_: [expected])


@pytest.mark.parametrize(
    "value",
    [np.float32("-inf"), np.float16(1.5), np.int32(2**24 + 1), np.int64(-3), np.int8(7), np.True_],
)
@pytest.mark.parametrize("given", [Const, np.asarray])
def test_pad_value(value, given):
    x = (normal(2, 3) * 3).round().astype(value.dtype)
    check_op("Pad", x, Const([1, -1, 0, 2]), given(value))


def test_pad_with_attributes():
    check_op("Pad", normal(2, 3), pads=[0, 1, 2, -1], value=1.5, opset=7)
    check_op("Pad", normal(2, 3), pads=[0, 2, 1, 1], mode="reflect", opset=10)


def test_pad_from_and_to_nothing():
    check_op("Pad", normal(0, 3), Const([1, 0, 1, 1]), Const(2.0))
    check_op("Pad", normal(2, 3), Const([-1, 0, -1, 1]))


@pytest.mark.parametrize("shape", [[2, 9], [8, 3], [5, 6], [4, 7]])
def test_center_crop_pad(shape):
    check_op("CenterCropPad", normal(5, 6), Const(shape))
    check_op("CenterCropPad", normal(6, 2, 5), Const(shape), axes=[-1, 0])


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [-9, -1, 0, 2, 9])
def test_trilu(upper, k):
    x = normal(2, 3, 4)
    x[0, 2, 0] = x[0, 0, 3] = np.inf
    check_op("Trilu", x, Const(k), upper=upper)
    check_op("Trilu", x, np.int64(k), upper=upper)


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_trilu_without_k(dtype):
    check_op("Trilu", np.ones((3, 3), dtype))


@pytest.mark.parametrize(
    ("shape", "pads", "mode", "message"),
    [
        ((3,), [1, 1], "mirror", "mode 'mirror'"),
        ((3,), [1], "edge", "1 pads"),
        ((3,), [-2, -2], "constant", "remove more"),
        ((0,), [1, 1], "edge", "empty tensor"),
    ],
)
def test_refusals(shape, pads, mode, message):
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.compile(one_node("Pad", normal(*shape), Const(pads), mode=mode)[0])
