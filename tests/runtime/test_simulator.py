from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_bridge
from ipu_bridge.lowering import pipeline
from tests.support import assert_matches, normal, parse

STEPS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum}


def half(text, *inputs, **weights):
    """Every node runs in half, even one that the lowering would raise to float32."""
    weights = {name: np.float16(data) for name, data in weights.items()}
    with mock.patch.object(pipeline, "choose_precision"):
        model = ipu_bridge.compile(parse(text.replace("float[", "float16["), **weights))
    return model(*map(np.float16, inputs))


def test_every_operator_rounds():
    text = "g (float[1] x, float[1] one) => (y) { a = Add(x, one) y = Sub(a, x) }"
    assert half(text, [2048], [1]) == 0


@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=6), st.integers(0, 99))
def test_chains_equal_saturating_half_arithmetic(steps, seed):
    x, z = (np.float16(normal(64, seed=seed + i) * 10.0 ** (np.arange(64) % 5)) for i in (0, 1))
    body = " ".join(f"v{i + 1} = {op}(v{i}, z)" for i, op in enumerate(steps))
    expected = x
    for op in steps:
        exact = STEPS[op](np.float64(expected), np.float64(z))
        expected = np.float16(np.clip(exact, -65504, 65504))
    got = half(f"g (float[64] v0, float[64] z) => (v{len(steps)}) {{ {body} }}", x, z)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Exp(x)", [12, 200, np.inf], [65504, 65504, np.inf]),
        ("y = Add(x, x)", [-6e4, -np.inf, np.nan], [-65504, -np.inf, np.nan]),
        ("y = Log(x)", [0, 1, -1], [-np.inf, 0, np.nan]),
        ("y = Reciprocal(x)", [0, 1e-7, 2], [np.inf, 65504, 0.5]),
    ],
)
def test_overflow_saturates_and_true_infinities_stay(body, x, expected):
    np.testing.assert_array_equal(half(f"g (float[3] x) => (y) {{ {body} }}", x), expected)


def test_a_matmul_saturates():
    text = "g (float[1,2] x) => (y) { y = MatMul(x, w) }"
    assert half(text, [[300, 300]], w=[[300.0], [300.0]]) == 65504


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range_names_the_node(index):
    source = parse("g (int64[1] i) => (y) { [lookup] y = Gather(table, i) }", table=normal(5, 2))
    model = assert_matches(source, {"i": np.array([-5])})
    with pytest.raises(ipu_bridge.DeviceError, match="Gather 'lookup': an index is outside"):
        model(np.array([index]))


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_is_an_error_and_overflow_wraps(op):
    model = ipu_bridge.compile(parse(f"g (int32[1] a, int32[1] b) => (y) {{ y = {op}(a, b) }}"))
    with pytest.raises(ipu_bridge.DeviceError, match="zero"):
        model(np.int32([1]), np.int32([0]))
    assert model(np.int32([-(2**31)]), np.int32([-1])) == (-(2**31) if op == "Div" else 0)


def test_zero_padding_before_max_pool_stays_zero():
    text = "g (float[1,1,3,3] x) => (y) { p = Pad(x, pads) y = MaxPool<kernel_shape=[2,2]>(p) }"
    assert_matches(parse(text, pads=[0, 0, 1, 1] * 2), {"x": -np.ones((1, 1, 3, 3), np.float32)})


@pytest.mark.parametrize("length", [1, 3, 2**22 + 2**20 + 1])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_int32_sum_wraps_around(length, sign):
    x = sign * np.random.default_rng(0).integers(2**31 - 99, 2**31, (1, length), np.int32)
    source = parse(f"g (int32[1,{length}] x) => (y) {{ y = ReduceSum(x, axes) }}", axes=[1])
    expected = x.sum(1, np.int32, keepdims=True)
    np.testing.assert_array_equal(ipu_bridge.compile(source)(x), expected, strict=True)
