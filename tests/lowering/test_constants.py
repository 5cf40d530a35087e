import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import ipu_bridge
from tests.support import Const, assert_matches, check_op, normal, one_node, parse


@pytest.mark.parametrize(
    "attribute",
    [
        {"value": numpy_helper.from_array(normal(2, 3))},
        {"value_int": 0},
        {"value_ints": [3, -1]},
        {"value_float": 0.0},
        {"value_floats": [0.5, 2.0]},
    ],
)
def test_constant(attribute):
    check_op("Constant", **attribute)


@pytest.mark.parametrize(
    "bounds", [{}, {"start": 1}, {"end": -1}, {"start": -9, "end": 9}, {"start": 2, "end": 1}]
)
def test_shape(bounds):
    check_op("Shape", normal(2, 3, 4), **bounds)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_size_identity_and_constant_of_shape(shape):
    check_op("Size", normal(*shape))
    check_op("Identity", normal(*shape))
    sizes = Const(np.array(shape, np.int64))
    check_op("ConstantOfShape", sizes, opset=9)
    check_op("ConstantOfShape", sizes, value=numpy_helper.from_array(np.array([7], np.int32)))


@pytest.mark.parametrize(
    "bounds",
    [
        (0, 5, 1),
        (10, 3, -3),
        (3, 3, 1),
        (5, 0, 2),
        (0.0, 1.0, 0.1),
        (0.1, 2.1, 0.5),
        (0.2, 1.2, 0.25),
    ],
)
def test_range(bounds):
    check_op("Range", *map(Const, bounds), opset=11)


@pytest.mark.parametrize("k", [-5, -1, 0, 2])
def test_eye_like(k):
    check_op("EyeLike", normal(3, 4), k=k)
    check_op("EyeLike", normal(3, 4), k=k, dtype=TensorProto.INT32)


def test_shape_arithmetic_folds():
    text = """g (float[2,3,4] x) => (y) {
        s = Shape(x)  n = Gather(s, first)  t = Concat<axis=0>(n, rest)  y = Reshape(x, t) }"""
    assert_matches(parse(text, first=[0], rest=[-1]), {"x": normal(2, 3, 4)})


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (("Range", Const(0), Const(4), Const(0)), "step is zero"),
        (("Range", Const(0), Const(2**40), Const(1)), "limit"),
        (("Range", Const(0), np.int64(4), Const(1)), "constant_inputs"),
        (("ConstantOfShape", Const([2**20, 2**20])), "limit"),
    ],
)
def test_refusals(operands, message):
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.compile(one_node(*operands)[0])
