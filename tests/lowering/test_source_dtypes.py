"""Whole models that are quantised, or in float16 or bfloat16."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import ipu_bridge
from ipu_bridge.dialect.values import dims, dtype, operands, stored
from tests.support import assert_close, assert_matches, lowered_graph, normal, onnx_runtime, parse

WEIGHTS = {"k": normal(16, 8, 3, 3) / 8, "b": normal(16), "w": normal(256, 10) / 16}
X = normal(2, 8, 6, 6)


def network(element="float", convert=np.asarray):
    text = f"""g ({element}[2,8,6,6] x) => ({element}[2,10] y) {{
        c = Conv(x, k, b)  r = Relu(c)  f = Flatten(r)  m = MatMul(f, w)  y = Identity(m) }}"""
    return parse(text, 22, **{name: convert(data) for name, data in WEIGHTS.items()})


def weight_dtypes(compiled):
    """Of the constants that are as large as a weight."""
    values = {value for node in lowered_graph(compiled) for value in operands(node)}
    return {dtype(v).name for v in values if stored(v) is not None and np.prod(dims(v)) > 1000}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._rest = iter([{"x": X}])

    def get_next(self):
        return next(self._rest, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_quantize_dequantize_models(tmp_path, per_channel, activations, precision):
    options = {"per_channel": per_channel, "activation_type": quantization.QuantType[activations]}
    onnx.save(network(), tmp_path / "source.onnx")
    quantization.quantize_static(
        tmp_path / "source.onnx", tmp_path / "q.onnx", Samples(), **options
    )
    model = onnx.load(tmp_path / "q.onnx")
    # Half precision can tip a value over to the next of 256 levels, which span at most 2 * max.
    tolerance = 1e-6 if precision == "fp32" else 2 / 255
    compiled = assert_matches(model, {"x": X}, tolerance=tolerance, precision=precision)
    assert weight_dtypes(compiled) == {"int8"}


def test_dynamically_quantised_model(tmp_path):
    onnx.save(network(), tmp_path / "source.onnx")
    options = {"weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(tmp_path / "source.onnx", tmp_path / "q.onnx", **options)
    compiled = assert_matches(onnx.load(tmp_path / "q.onnx"), {"x": X})
    assert weight_dtypes(compiled) == {"uint8"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("element", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_models(element, precision):
    name, x = np.dtype(element).name, X.astype(element)
    widened = network("float", lambda data: data.astype(element).astype(np.float32))
    (expected,) = onnx_runtime(widened, {"x": x.astype(np.float32)})
    compiled = ipu_bridge.compile(network(name, lambda w: w.astype(element)), precision=precision)
    y = compiled.run({"x": x})["y"]
    assert y.dtype == element
    assert_close(y.astype(np.float32), expected, float(ml_dtypes.finfo(element).eps))
    is_half = name == "float16" or precision == "fp16"
    assert weight_dtypes(compiled) == {"float16" if is_half else "float32"}


BOTH_PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def float32_ops(compiled):
    nodes = [node for node in lowered_graph(compiled) if node.op_type != "Cast"]
    return [node.op_type for node in nodes if dtype(node.outputs[0]) == np.float32]


@BOTH_PRECISIONS
@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = ReduceSum(c)", ["ReduceSum"]),
        ("a = Add(c, far)  b = Sub(a, far)  y = Tanh(b)", ["Add", "Sub", "Tanh"]),
        ("m = MatMul(c, w)  h = Cast<to=10>(m)  y = Tanh(h)", ["Gemm"]),
    ],
)
def test_a_half_models_own_float32_part_is_kept(body, kept, precision):
    text = f"g (float16[1,6400] x) => (y) {{ c = Cast<to=1>(x)  {body} }}"
    source = parse(text, far=normal(6400) + 3000, w=normal(6400, 2) / 1000)
    feeds = {"x": np.full((1, 6400), 20, np.float16)}
    compiled = assert_matches(source, feeds, tolerance=1e-3, precision=precision)
    assert float32_ops(compiled) == kept


def test_a_float32_model_that_rounds_one_value_is_still_converted():
    text = "g (float[2,8] x) => (y) { h = Cast<to=10>(x)  f = Cast<to=1>(h)  y = MatMul(f, w) }"
    source = parse(text, w=normal(8, 8))
    compiled = assert_matches(source, {"x": normal(2, 8)}, tolerance=2e-3, precision="fp16")
    assert float32_ops(compiled) == []


@BOTH_PRECISIONS
def test_a_half_models_sum_of_squares_is_protected(precision):
    text = """g (float16[4,64] x) => (y) {
        p = Pow(x, two)  v = ReduceMean(p, last)  a = Add(v, eps)  s = Sqrt(a)  n = Div(x, s)
        y = MatMul(n, w) }"""
    x, w = normal(4, 64).astype(np.float16), normal(64, 8).astype(np.float16)
    x[:, 3] = 800
    source = parse(text, two=np.float16(2), last=[-1], eps=np.float16(1e-5), w=w)
    compiled = ipu_bridge.compile(source, precision=precision)
    wide = x.astype(np.float32)
    expected = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True)) @ w.astype(np.float32)
    assert_close(compiled(x).astype(np.float32), expected, 2e-3)
    assert "Gemm" not in float32_ops(compiled)


@BOTH_PRECISIONS
def test_a_half_models_rotary_angles_are_not_rounded(precision):
    text = "g (int64[3,1] at) => (y) { p = Cast<to=10>(at)  a = Mul(p, rates)  y = Sin(a) }"
    rates, at = np.float16([[1, 0.3162]]), np.array([[777], [4097], [100_000]])
    compiled = ipu_bridge.compile(parse(text, rates=rates), precision=precision)
    assert_close(compiled(at).astype(np.float64), np.sin(at * rates.astype(np.float64)), 4e-3)
    assert dtype(lowered_graph(compiled).outputs[0]) == np.float16


@BOTH_PRECISIONS
def test_keep_fp32_lifts_layers_of_a_half_model(precision):
    text = """g (float16[1,8] x) => (y) {
        [up] a = MatMul(x, large)  [down] b = MatMul(a, small)  y = Neg(b) }"""
    eye = np.eye(8, dtype=np.float16)
    source = parse(text, large=eye * 512, small=eye / 512)
    compiled = ipu_bridge.compile(source, precision=precision, keep_fp32=["up", "down"])
    x = np.full((1, 8), 1000, np.float16)
    np.testing.assert_array_equal(compiled(x), -x, strict=True)
    assert float32_ops(compiled) == ["Gemm", "Gemm"]
