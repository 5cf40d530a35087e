import numpy as np
import pytest

import ipu_bridge
from tests.support import Const, check_op, normal, one_node, onnx_reference

X = normal(2, 1, 3, 4)


@pytest.mark.parametrize(
    ("shape", "target", "allowzero"),
    [
        ((2, 3, 4), [0, -1], 0),
        ((2, 3, 4), [-1, 0, 2], 0),
        ((1, 1), [], 0),
        ((), [1, -1], 0),
        ((0, 3, 4), [-1, 6], 0),
        ((0, 3, 4), [3, 4, 0], 1),
    ],
)
def test_reshape(shape, target, allowzero):
    check_op("Reshape", normal(*shape), Const(np.array(target, np.int64)), allowzero=allowzero)


def test_reshape_keeps_an_empty_batch():
    check_op("Reshape", normal(0, 3, 4), Const([0, -1]), reference=lambda *_: [normal(0, 12)])


@pytest.mark.parametrize("axis", [-4, -1, 0, 2, 4])
def test_flatten(axis):
    check_op("Flatten", X, axis=axis)


@pytest.mark.parametrize(
    ("op", "axes"), [("Squeeze", [-3]), ("Unsqueeze", [5, -6]), ("Unsqueeze", [2])]
)
def test_axes_as_attribute_or_operand(op, axes):
    check_op(op, X, axes=axes, opset=11)
    check_op(op, X, Const(axes), opset=13)


def test_squeeze_without_axes():
    check_op("Squeeze", normal(1, 3, 1))
    check_op("Squeeze", normal(1, 1), opset=7)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "int8", "bool"])
def test_movement_at_each_dtype(dtype):
    x = (X * 4).round().astype(dtype)
    check_op("Transpose", x)
    check_op("Transpose", x, perm=[2, 0, 1, 3])
    check_op("Concat", x, x[..., :0], Const(x[..., :2]), axis=-1)
    check_op("Tile", x, Const([2, 3, 1, 2]))
    check_op("Expand", x, Const([2, 1, 5, 1, 1]))
    check_op("Slice", x, *map(Const, ([-1], [-9], [3], [-2])))


@pytest.mark.parametrize("repeats", [[1, 1, 1, 1], [1, 5, 1, 1], [0, 1, 2, 1]])
def test_tile(repeats):
    check_op("Tile", X, Const(repeats))


@pytest.mark.parametrize("shape", [[4], [0, 1, 1], [3, 1, 1, 1, 1]])
def test_expand(shape):
    check_op("Expand", X, Const(shape), opset=8)


def test_split():
    x = normal(2, 7)
    check_op("Split", x, outputs=2, opset=7)
    check_op("Split", x, outputs=3, axis=-1, split=[2, 0, 5], opset=11)
    check_op("Split", x, Const([0, 7]), outputs=2, axis=1, opset=13)
    check_op("Split", x, outputs=3, axis=1, num_outputs=3, opset=18)
    check_op("Split", normal(0), Const([0, 0]), outputs=2)


def test_slice_with_attributes():
    check_op("Slice", X, starts=[1, -2], ends=[1000, -1], axes=[0, 3], opset=9)
    check_op("Slice", X, starts=[1], ends=[2], opset=7)


@pytest.mark.parametrize("seed", range(80))
def test_slice_clamps_like_onnx(seed):
    rng = np.random.default_rng(seed)
    bounds = [*range(-7, 8), 2**63 - 1, -(2**63), 2**31 - 1]
    axes = rng.permutation(3)[: rng.integers(1, 3)] - 3 * rng.integers(2)
    starts, ends = rng.choice(bounds, (2, len(axes)))
    steps = rng.choice([1, 2, 3, 9, -1, -2, -9], len(axes))
    check_op("Slice", normal(5, 1, 6), *map(Const, (starts, ends, axes, steps)), opset=11)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_and_space(mode):
    check_op("DepthToSpace", normal(2, 18, 2, 4), blocksize=3, mode=mode, opset=11)
    x = normal(2, 3, 4, 6)
    check_op("SpaceToDepth", x, blocksize=2, opset=7)
    check_op("SpaceToDepth", x, blocksize=2, mode=mode, opset=28, reference=onnx_reference)


@pytest.mark.parametrize(
    ("operands", "attrs", "message"),
    [
        (("Reshape", X, Const([5, -1])), {}, "cannot be reshaped"),
        (("Reshape", X, np.array([6, 4])), {}, "constant_inputs"),
        (("Squeeze", X, Const([0])), {}, "size 1"),
        (("Unsqueeze", X, Const([0, -6])), {}, "twice"),
        (("Split", X), {"outputs": 2, "axis": 2, "opset": 13}, "equal parts"),
        (("Slice", X, *map(Const, ([0], [1], [0], [0]))), {}, "step is zero"),
        (("Tile", X, Const([2])), {}, "do not fit"),
    ],
)
def test_refusals(operands, attrs, message):
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.compile(one_node(*operands, **attrs)[0])
