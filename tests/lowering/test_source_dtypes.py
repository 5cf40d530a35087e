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
