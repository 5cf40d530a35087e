"""An exported graph compiles again, and gives the same results."""

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.dialect.operators import GRAPHCORE, OPERATORS
from tests.random_graphs.generator import generate
from tests.support import assert_close, assert_matches, normal, parse

# Lowering again can fuse more, or order a sum differently, which moves the last digit.
TOLERANCES = {"fp32": 1e-6, "fp16": 1e-3}


def check_round_trip(compiled, feeds, path, tolerance):
    """Returns the exported graph. Its ports have the device's dtypes, and none is empty."""
    expected = [y for y in compiled.run(feeds).values() if y.size]
    compiled.export_onnx(path)
    graph = onnx.load(path).graph
    given = zip(graph.input, (x for x in feeds.values() if x.size), strict=True)
    element = onnx.helper.tensor_dtype_to_np_dtype
    feeds = {v.name: x.astype(element(v.type.tensor_type.elem_type)) for v, x in given}
    results = ipu_bridge.compile(path).run(feeds).values()
    for got, wanted in zip(results, expected, strict=True):
        assert_close(got.astype(wanted.dtype), wanted, tolerance)
    return graph


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 500))]
)
def test_random_graphs(seed, precision, tmp_path):
    model, feeds = generate(seed)
    compiled = ipu_bridge.compile(model, precision=precision)
    if not any(y.size for y in compiled.run(feeds).values()):
        pytest.skip("every output is empty, so the exported graph has none")
    check_round_trip(compiled, feeds, tmp_path / "exported.onnx", TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_every_graphcore_operator(precision, tmp_path):
    model = parse(
        """g (float[2,4] x, int32[2,4] i, int32[2,4] j) => (a, b, c, d, e, f, g, h, k, l, m) {
            a = Gelu(x)  b = Gelu<approximate="tanh">(x)  s = Sigmoid(x)  c = Mul(x, s)
            d = Round(x)  e = LayerNormalization(x, scale)  f = Slice(x, last, first, last, step)
            n = BitwiseNot(i)  o = BitwiseOr(n, j)  p = BitwiseXor(o, i)  g = BitwiseAnd(p, j)
            h = ScatterElements<axis=1, reduction="max">(x, j, d)
            k = Sinh(x)  l = Softplus(x)  top, m = TopK(x, two) }""",
        two=[2],
        scale=normal(4),
        last=[-1],
        first=[-9],
        step=[-2],
    )
    i = np.arange(8, dtype=np.int32).reshape(2, 4)
    feeds = {"x": normal(2, 4), "i": i, "j": i % 3}
    compiled = assert_matches(model, feeds, precision=precision, tolerance=2e-3)
    graph = check_round_trip(compiled, feeds, tmp_path / "exported.onnx", tolerance=0)
    own = {name for name, operator in OPERATORS.items() if operator.domain == GRAPHCORE}
    own -= {"CopyVarUpdate", "Detach"}  # only graphs with state, or for training, have these
    assert {node.op_type for node in graph.node if node.domain} == own


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_sharded_graph(precision, tmp_path):
    model = parse(
        "g (float[8,64] x) => (y) { a = MatMul(x, v)  b = Softmax(a)  y = MatMul(b, w) }",
        v=normal(64, 64),
        w=normal(64, 64, seed=1),
    )
    compiled = ipu_bridge.compile(model, num_ipus=2, precision=precision)
    graph = check_round_trip(compiled, {"x": normal(8, 64)}, tmp_path / "exported.onnx", 0)
    assert {a.i for n in graph.node for a in n.attribute if a.name == "__ipu_number"} == {0, 1}
