import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_bridge
from tests.support import Const, check_op, normal, one_node


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul(left, right):
    check_op("MatMul", normal(*left), normal(*right, seed=1))


@given(st.booleans(), st.booleans(), st.sampled_from([(), (4,), (2, 1), (2, 4)]), st.booleans())
def test_gemm(trans_a, trans_b, bias, constant):
    a, b = normal(*(3, 2) if trans_a else (2, 3)), normal(*(4, 3) if trans_b else (3, 4))
    weights = [Const(w) if constant else w for w in (b, normal(*bias))]
    check_op("Gemm", a, *weights, transA=int(trans_a), transB=int(trans_b), alpha=0.5, beta=-2.0)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")
@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("shape", [(3,), (2, 3, 3), (2, 1, 3, 3), (0, 3, 3)])
def test_gemm_of_any_rank(shape, trans_a):
    a, b, c = normal(*shape), normal(4, 3), normal(4)
    expected = 0.5 * (a.mT if trans_a and a.ndim > 1 else a) @ b.T + c
    attrs = {"transA": trans_a, "transB": 1, "alpha": 0.5}
    check_op("Gemm", a, Const(b), Const(c), opset=29, reference=lambda *_: [expected], **attrs)


def test_determinant_pivots():
    matrices = normal(3, 5, 5)
    matrices[0, 0, 0] = matrices[1, :, 0] = 0
    check_op("Det", matrices)


def check_einsum(equation, operands):
    def reference(*_):
        return [np.einsum(equation, *operands)]

    check_op("Einsum", *operands, equation=equation, reference=reference)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("bA", [(2, 3)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("i...,->...i", [(2, 3, 4), ()]),
    ],
)
def test_einsum_notation(equation, shapes):
    check_einsum(equation, [normal(*shape) for shape in shapes])


@given(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3), st.data())
def test_einsum(terms, data):
    sizes = {"a": 2, "b": 3, "c": 1, "d": 4}
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    wanted = "".join(labels[: data.draw(st.integers(0, len(labels)))])
    operands = [1 + normal(*map(sizes.get, term), seed=i) ** 2 for i, term in enumerate(terms)]
    check_einsum(f"{','.join(terms)}->{wanted}", operands)


@pytest.mark.parametrize("equation", ["ijk", "ij,jk", "ij->k", "ii", "ij->ii", "i1"])
def test_einsum_refuses_an_equation_that_does_not_fit(equation):
    with pytest.raises(ipu_bridge.CompileError, match=r"does not fit|differ in size"):
        ipu_bridge.compile(one_node("Einsum", normal(2, 3), equation=equation)[0])
