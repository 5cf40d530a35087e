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


def test_log_softmax_of_a_nearly_certain_class():
    margins = np.linspace(0, 60, 200, dtype=np.float32)
    y = run("LogSoftmax", np.stack([0 * margins, -margins, -margins]), axis=0)
    np.testing.assert_allclose(y[0], -np.log1p(2 * np.exp(-np.float64(margins))), rtol=3e-4)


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
