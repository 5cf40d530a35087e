import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.values import dtype
from tests.support import assert_matches, lowered_graph, normal, parse


def in_half(text, feeds, tolerance=4e-3, keep_fp32=None, **weights):
    model = parse(text, **weights)
    return assert_matches(model, feeds, tolerance=tolerance, precision="fp16", keep_fp32=keep_fp32)


def full_ops(compiled):
    graph = lowered_graph(compiled)
    return [n.op_type for n in graph if n.op_type != "Cast" and dtype(n.outputs[0]) == F32]


def test_weights_and_streams_are_half():
    text = "g (float[4,32] x) => (y) { m = MatMul(x, w) y = Tanh(m) }"
    graph = lowered_graph(in_half(text, {"x": normal(4, 32)}, w=normal(32, 8) / 6))
    values = [*graph.inputs, *graph.outputs, *graph.initializers.values()]
    assert {dtype(value) for value in values} == {F16}


@pytest.mark.parametrize("mask", [-1e9, float(np.finfo(np.float32).min)])
def test_an_attention_mask_is_clamped(mask):
    text = """g (float[2,5] x, float[2,5] hidden) => (y) {
        bias = Mul(hidden, mask)  scores = Add(x, bias)  y = Softmax(scores) }"""
    feeds = {"x": normal(2, 5), "hidden": np.float32([[0, 0, 0, 1, 1], [0, 1, 1, 1, 1]])}
    assert full_ops(in_half(text, feeds, mask=mask)) == []


def test_a_large_constant_that_is_no_mask_keeps_its_value():
    text = "g (float[8] x) => (y, big) { big = Mul(x, c) r = Relu(big) s = Div(r, c) y = Tanh(s) }"
    in_half(text, {"x": normal(8)}, c=3e6)


def test_a_huge_variance_is_folded_before_rounding():
    text = "g (float[2,3,4] x) => (y) { y = BatchNormalization(x, one, zero, zero, variance) }"
    feeds = {"x": normal(2, 3, 4) * 1e4}
    in_half(text, feeds, one=[1.0] * 3, zero=[0.0] * 3, variance=[9.8e7, 2e8, 1e8])


@pytest.mark.parametrize("scale", [0, 1e-4, 1, 3000])
@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) y = Div(x, s)",
        "n = ReduceL2(x, last) s = Clip(n, eps) y = Div(x, s)",
        "y = LayerNormalization<epsilon=1e-12>(x, gain)",
    ],
    ids=["rms", "l2", "layer"],
)
def test_norms_survive_squares_and_tiny_epsilons(body, scale):
    x = (normal(3, 64) * scale).astype(np.float16).astype(np.float32)
    text = f"g (float[3,64] x) => (z) {{ {body} z = Tanh(y) }}"
    compiled = in_half(text, {"x": x}, eps=1e-12, last=[-1], gain=[1.0] * 64)
    assert "Tanh" not in full_ops(compiled)


CANCELLING = """g (float[1] x) => (y) {
    [up] a = Add(x, one)  [down] b = Sub(a, x)  y = Tanh(b) }"""


@pytest.mark.parametrize("keep", [["up", "down"], ["Add", "Sub"], {"up", "Sub"}])
def test_keep_fp32_takes_node_names_and_operator_types(keep):
    compiled = in_half(CANCELLING, {"x": np.float32([2048.25])}, keep_fp32=keep, one=1.0)
    assert full_ops(compiled) == ["Add", "Sub"]


def test_a_float_that_becomes_an_integer_is_not_rounded_first():
    in_half("g (float[2] x) => (y) { y = Cast<to=7>(x) }", {"x": np.float32([2049, 70001])})


def test_an_input_beyond_half_is_clamped_with_a_warning(caplog):
    model = ipu_bridge.compile(parse("g (float[1] x) => (y) { y = Neg(x) }"), precision="fp16")
    assert model(np.float32([1e6])) == -65504
    assert "'x' has values beyond half precision" in caplog.text


def test_a_tiny_bias_is_not_taken_for_an_epsilon():
    text = "g (float[8] x) => (y) { a = Add(x, tiny) y = Tanh(a) }"
    assert full_ops(in_half(text, {"x": normal(8)}, tiny=1e-6)) == []


@pytest.mark.parametrize("product", ["Mul", "MatMul"])
def test_rotary_angles_of_late_positions_are_not_rounded(product):
    text = f"""g (int64[3,1] position, float[3,4] x) => (y) {{
        p = Cast<to=1>(position)  angle = {product}(p, rates)  s = Sin(angle)  y = Mul(x, s) }}"""
    source = parse(text, rates=[[1.0, 0.3162, 0.1, 0.03162]])
    feeds = {"position": np.array([[777], [4097], [100_000]]), "x": normal(3, 4)}
    model = assert_matches(source, feeds, precision="fp16", tolerance=2e-3)
    assert lowered_graph(model).outputs[0].dtype.numpy() == np.float16


def test_a_large_integer_is_scaled_before_it_is_rounded():
    text = "g (int32[1,2] n) => (y) { f = Cast<to=1>(n)  s = Div(f, unit)  y = MatMul(s, w) }"
    source = parse(text, unit=1000.0, w=normal(2, 2))
    feeds = {"n": np.int32([[100_000, 4097]])}
    model = assert_matches(source, feeds, precision="fp16", tolerance=2e-3)
    assert lowered_graph(model).outputs[0].dtype.numpy() == np.float16
