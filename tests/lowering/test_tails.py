"""Results near zero keep their relative accuracy."""

import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_matches, lowered_ops, normal, one_node, parse

SPELLED_OUT = """g (float[4,4] x) => (y) {{
    e = Exp(x)  s = ReduceSum<keepdims={}, axes=[{}]>(e)  l = Log(s)  y = Sub({}, l) }}"""


def run(op_type, x, **attrs):
    model, feeds = one_node(op_type, x, **attrs)
    return ipu_bridge.compile(model).run(feeds)["y0"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_softmax_is_one_kernel(op_type, dtype):
    model, feeds = one_node(op_type, normal(4, 50, dtype=dtype))
    compiled = assert_matches(model, feeds, tolerance=np.finfo(dtype).resolution * 2)
    assert lowered_ops(compiled) == [op_type]


@pytest.mark.parametrize(
    ("keepdims", "axes", "minuend", "is_one"),
    [(1, "0", "x", True), (0, "1", "x", False), (1, "0,1", "x", False), (1, "1", "e", False)],
)
def test_only_a_true_log_softmax_is_recognised(keepdims, axes, minuend, is_one):
    model = parse(SPELLED_OUT.format(keepdims, axes, minuend), 11)
    assert ("LogSoftmax" in lowered_ops(assert_matches(model, {"x": normal(4, 4)}))) == is_one


def test_the_negative_tail_of_gelu():
    x = np.linspace(-8, 8, 101)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    y = run("Gelu", x.astype(np.float32), approximate="tanh")
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-14)
