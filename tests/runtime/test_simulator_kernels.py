"""The simulator rounds as the device's kernels do. The references are NumPy's half arithmetic."""

import numpy as np
import onnx_ir as ir
import pytest

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import dtype, new_value
from ipu_bridge.runtime.simulator.translation import Translation
from tests.support import normal

HALF = np.float16
X = HALF(normal(16, 64) * 3)


def simulate(op_type, x, *constants, result=0, **attrs):
    """One dialect node as a saved executable may hold it, without any lowering."""
    value = new_value(x.dtype, x.shape, "x")
    graph = ir.Graph([value], [], nodes=[])
    y = Builder(graph).multi(op_type, value, *constants, **attrs)[result]
    translation = Translation()
    feeds = {translation.input(value): x}
    translation.node(y.producer())
    wanted = [translation.output(y)]
    (found,) = translation.out.session().run(wanted, feeds)
    assert found.dtype == dtype(y)
    return found


def assert_same_bits(got, expected):
    """Two float32 results that differ in their last bit can, rarely, round to different halves."""
    assert expected.dtype == HALF
    assert (got != expected).mean() < 0.005


def exp(x):
    return HALF(np.exp(np.float64(x)))


def test_softmax_and_its_logarithm():
    shifted = X - X.max(1, keepdims=True)
    total = exp(shifted).sum(1, np.float64, keepdims=True)
    assert_same_bits(simulate("Softmax", X, axis=1), exp(shifted) * HALF(1 / total))
    assert_same_bits(simulate("LogSoftmax", X, axis=1), shifted - HALF(np.log(total)))


def test_log_softmax_saturates_and_keeps_a_true_infinity():
    y = simulate("LogSoftmax", HALF([[6e4, -6e4, -np.inf]]), axis=1)
    np.testing.assert_array_equal(y, [[0, -65504, -np.inf]])


def test_gemm_rounds_before_its_bias():
    weight, bias = HALF(normal(64, 32)), HALF(normal(32))
    expected = HALF(np.float64(X) @ np.float64(weight)) + bias
    assert_same_bits(simulate("Gemm", X, weight, bias), expected)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_norm_stores_its_statistics_in_half(groups):
    x, scale, bias = X + HALF(100), HALF(normal(64)), HALF(normal(64, seed=1))
    rows = x.reshape(16 * groups, -1)
    centred = rows - HALF(rows.mean(1, np.float64, keepdims=True))
    inverse = HALF((np.mean(np.float64(centred) ** 2, 1, keepdims=True) + 1e-5) ** -0.5)
    y = simulate("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=1e-5)
    assert_same_bits(y, (centred * inverse).reshape(x.shape) * scale + bias)


def test_elu_and_selu():
    elu = np.maximum(X, 0) + HALF(1.7) * (exp(np.minimum(X, 0)) - 1)
    assert_same_bits(simulate("Elu", X, alpha=1.7), elu)
    assert_same_bits(simulate("Selu", X, alpha=1.7, gamma=1.1), elu * HALF(1.1))


def test_the_textbook_formulas_fail_as_on_the_device():
    assert simulate("Softplus", HALF([-8.5])) == 0
    assert simulate("Asinh", HALF([-100])) == -np.inf
    assert simulate("Sinh", HALF([1e-4])) == 0
    assert simulate("Atanh", HALF([1e-4])) == 0


def test_a_mean_stores_its_sum_in_half():
    sixes = np.full((112, 112), 6, HALF)
    assert simulate("ReduceMean", sixes, axes=[0, 1], keepdims=0) == HALF(65504 / 112**2)


def test_an_average_pool_keeps_a_running_sum():
    x, expected = X.reshape(1, 1, 16, 64), np.zeros(16, HALF)
    for column in range(32):
        expected += X[:, column] * HALF(1 / 32)
    y = simulate("AveragePool", x, kernel_shape=[1, 32], strides=[1, 64], pads=[0] * 4)
    np.testing.assert_allclose(y.ravel(), expected, rtol=0, atol=1e-7)


def test_top_k_does_not_keep_the_order_of_equal_elements():
    positions = simulate("TopK", np.float32([1, 5, 5, 0]), [3], axis=0, result=1)
    np.testing.assert_array_equal(positions, [2, 1, 0])
