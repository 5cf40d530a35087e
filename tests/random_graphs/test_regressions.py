"""Faults between operators, each in its smallest graph."""

import numpy as np
import pytest

from tests.support import Const, assert_matches, check_op, normal, parse


@pytest.mark.parametrize(
    ("op_type", "factor", "size"),
    [("Mul", 1e20, 1e20), ("Div", -1e-20, 1e20), ("Mul", 1e-25, 1e-25), ("Div", 1e25, 1e-25)],
)
def test_a_factor_stays_after_a_product_whose_operand_it_would_take_out_of_range(
    op_type, factor, size
):
    model = parse(
        "g (float[3,4] x, float[4,2] w, float[2] b) => (y)"
        f"{{ p = MatMul(x, w) q = {op_type}(p, factor) y = Add(q, b) }}",
        factor=factor,
    )
    x, w = normal(3, 4) * size, normal(4, 2) / size
    assert_matches(model, {"x": x, "w": w, "b": np.zeros(2, np.float32)})


def test_a_product_that_is_returned_and_also_transposed():
    model = parse(
        "g (float[4,4] x) => (p, y)"
        "{ u = Transpose(x) p = MatMul(u, w) t = Transpose(p) y = MatMul(t, w) }",
        w=normal(4, 2),
    )
    assert_matches(model, {"x": normal(4, 4)})


def test_celu_of_a_constant():
    check_op("Celu", Const(normal(5)))
