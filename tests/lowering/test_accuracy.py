"""Where one of PopART's kernels would be wrong, the lowered graph is right."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.lowering import pipeline
from tests.support import Const, assert_close, check_op, lowered_ops, normal, one_node, parse

POSITIVE = np.geomspace(1e-4, 6e4, 200)
BOTH_SIGNS = np.concatenate([-POSITIVE, [0], POSITIVE])
INFINITIES = [-np.inf, np.inf]
BIG = 2**31 - 1


def run(op_type, *operands, **attrs):
    model, feeds = one_node(op_type, *operands, **attrs)
    return ipu_bridge.compile(model).run(feeds)["y0"]


def assert_needs_the_pass(check, monkeypatch):
    """The check passes, and fails on the kernel that the lowering avoids."""
    check()
    monkeypatch.setattr(pipeline, "accurate_forms", lambda graph, training: None)
    with pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("op_type", "attrs", "exact", "x"),
    [
        ("Softplus", {}, lambda x: np.logaddexp(x, 0), [*BOTH_SIGNS[BOTH_SIGNS > -60], np.inf]),
        ("Asinh", {}, np.arcsinh, [*BOTH_SIGNS, *INFINITIES]),
        ("Acosh", {}, np.arccosh, [1, *(1 + POSITIVE), np.inf]),
        ("Atanh", {}, np.arctanh, [-1, *BOTH_SIGNS[abs(BOTH_SIGNS) < 1], 1]),
        ("Sinh", {}, np.sinh, [*BOTH_SIGNS[abs(BOTH_SIGNS) < 11], 11.7, *INFINITIES]),
        ("Elu", {"alpha": -0.5}, lambda x: np.where(x > 0, x, -np.expm1(x) / 2), [-2, 0, 2]),
    ],
)
def test_functions_are_accurate_in_their_whole_range(op_type, attrs, exact, x, dtype, monkeypatch):
    x, limits = np.array(x, dtype), np.finfo(dtype)
    with np.errstate(divide="ignore"):
        expected = exact(np.float64(x))

    def check():
        y = run(op_type, x, **attrs)
        np.testing.assert_allclose(y, expected, 4 * limits.eps, limits.smallest_subnormal)

    assert_needs_the_pass(check, monkeypatch)


def test_asinh_and_acosh_do_not_overflow_float32():
    x = np.float32([1e20, 3e38])
    np.testing.assert_allclose(run("Asinh", -x), np.arcsinh(-x), rtol=1e-6)
    np.testing.assert_allclose(run("Acosh", x), np.arccosh(x), rtol=1e-6)


def test_a_half_cosh_reaches_the_end_of_the_range(monkeypatch):
    x = np.float16([-11.7, 0, 11.7])
    assert_needs_the_pass(lambda: check_op("Cosh", x, tolerance=1e-3), monkeypatch)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axes", [[2, 3], [0, 2, 3], [1, 2], [0, 1, 2, 3], [0, 3], [1, 2, 3]])
def test_a_half_mean_whose_sum_overflows(axes, keepdims, monkeypatch):
    x = np.float16(normal(2, 3, 112, 112) * 99 + 600)
    expected = np.float64(x).mean(tuple(axes), keepdims=bool(keepdims))

    def check():
        y = run("ReduceMean", x, Const(axes), keepdims=keepdims)
        assert y.shape == expected.shape
        np.testing.assert_allclose(y, expected, rtol=5e-4)

    assert_needs_the_pass(check, monkeypatch)


def test_a_half_mean_keeps_an_infinity():
    y = run("ReduceMean", np.float16([[1, np.inf], [1, 2]]), Const([1]), keepdims=0)
    np.testing.assert_array_equal(y, [np.inf, 1.5])


@pytest.mark.parametrize("pad", [0, 1])
def test_a_half_average_pool_with_a_large_window(pad, monkeypatch):
    x = np.float16(normal(1, 2, 28, 28) / 100 + 6.1)
    attrs = {"kernel_shape": [14, 14], "strides": [14, 14], "pads": [pad] * 4}
    assert_needs_the_pass(lambda: check_op("AveragePool", x, tolerance=1e-3, **attrs), monkeypatch)


def test_integer_mod_with_divisors_near_the_limit(monkeypatch):
    numbers = np.int32([-BIG - 1, -BIG, -(2**30) - 1, -7, -1, 1, 7, 2**30 + 1, BIG - 1, BIG])
    a, b = np.meshgrid(numbers, numbers)

    def check():
        np.testing.assert_array_equal(run("Mod", a, b), np.int64(a) % b)
        np.testing.assert_array_equal(run("Mod", a, Const(np.int32(BIG))), np.int64(a) % BIG)

    assert_needs_the_pass(check, monkeypatch)


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
def test_an_infinity_in_a_running_sum_spares_the_other_sums(exclusive, reverse, monkeypatch):
    x = np.float32([[1, 2, np.inf, 3, 4], [1, 2, 3, 4, 5]])
    attrs = {"exclusive": exclusive, "reverse": reverse}
    assert_needs_the_pass(lambda: check_op("CumSum", x, Const(1), **attrs), monkeypatch)


def test_a_long_running_sum_needs_no_triangle():
    operators = lowered_ops(check_op("CumSum", normal(2, 16000), Const(1)))
    assert "CumSum" not in operators
    assert operators.count("Add") == 14


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.int64, np.uint8])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
def test_top_k_gives_the_first_of_equal_elements(axis, largest, dtype):
    x = np.random.default_rng(0).integers(0, 3, (9, 11))
    model, feeds = one_node(
        "TopK", x.astype(dtype), Const([5]), axis=axis, largest=largest, outputs=2
    )
    values, positions = ipu_bridge.compile(model).run(feeds).values()
    expected = np.argsort(-x if largest else x, axis, kind="stable").take(range(5), axis)
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, axis))


def test_rewritten_functions_train_in_half_precision():
    text = "g (float[4,8] x) => (y) { a = MatMul(x, w)  b = Softplus(a)  y = Asinh(b) }"
    source, moves = parse(text, w=normal(8, 8)), []
    for precision in ("fp16", "fp32"):
        trainer = ipu_bridge.Trainer(
            source, loss="mse", optimizer=ipu_bridge.SGD(1), precision=precision
        )
        trainer.step(normal(4, 8), normal(4, 8, seed=1))
        moves.append(trainer.weights["w"] - normal(8, 8))
    assert_close(*moves, tolerance=5e-3)
