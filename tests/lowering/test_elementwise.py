import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import ipu_bridge
from tests.support import (
    Const,
    assert_matches,
    check_op,
    lowered_graph,
    lowered_ops,
    normal,
    onnx_reference,
    parse,
)

SPECIAL = np.float32([-np.inf, -1.5, 0, 0.5, 2.5, np.inf, np.nan])


@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        *((name, {}) for name in ["Selu", "Mish", "HardSwish", "Gelu", "Softplus", "Round"]),
        ("Gelu", {"approximate": "tanh"}),
        ("Celu", {"alpha": 2.0}),
        ("Shrink", {"bias": 0.3, "lambd": 0.7}),
        ("Clip", {"min": -0.5, "opset": 7}),
        ("Dropout", {"ratio": 0.3, "opset": 10}),
    ],
)
@pytest.mark.parametrize("shape", [(), (3, 7)])
def test_activation(op_type, attrs, shape):
    check_op(op_type, np.asarray(3 * normal(*shape)), **attrs)


@pytest.mark.parametrize("op_type", ["LessOrEqual", "GreaterOrEqual"])
def test_comparison_with_nan(op_type):
    check_op(op_type, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("negative", [0, 1])
@pytest.mark.parametrize("positive", [0, 1])
def test_is_inf(negative, positive):
    check_op("IsInf", SPECIAL, detect_negative=negative, detect_positive=positive)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int8"])
@pytest.mark.parametrize("kind", [Const, np.asarray])
@pytest.mark.parametrize("bounds", [(-2, 3), (3, -2), (None, 1)])
def test_clip(dtype, kind, bounds):
    limits = [None if bound is None else kind(np.array(bound, dtype)) for bound in bounds]
    check_op("Clip", np.arange(-5, 5).astype(dtype), *limits)


def test_power_of_mixed_dtypes():
    assert lowered_ops(check_op("Pow", normal(5), Const(2))) == ["Pow"]
    check_op("Pow", np.int32([2, 10, 17]), np.float32([0.5, 1.5, 0.5]))


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bit_shift(dtype, direction):
    info = np.iinfo(dtype)
    x, counts = np.array([[1], [77], [info.max]], dtype), np.arange(info.bits + 2, dtype=dtype)
    check_op("BitShift", x, counts, direction=direction, reference=onnx_reference)


def test_cast_to_bfloat16_rounds_ties_to_even():
    upper = np.arange(0x0080, 0x7F80, dtype=np.uint32)[:, None] << 16
    x = np.append((upper + np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view(np.float32), SPECIAL)
    body = "h = Cast<to=16>(x) y = Cast<to=1>(h)"
    model = parse(f"g (float[{x.size}] x) => (float[{x.size}] y) {{ {body} }}")
    expected = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(ipu_bridge.compile(model)(x), expected)


def test_what_the_device_cannot_do_is_refused():
    with pytest.raises(ipu_bridge.Error, match="training mode"):
        check_op("Dropout", normal(3), Const(0.5), Const(True))
    with pytest.raises(ipu_bridge.Error, match="float8"):
        check_op("Cast", normal(3), to=TensorProto.FLOAT8E4M3FN)


@pytest.mark.parametrize(("op_type", "function"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_precision_near_zero(op_type, function):
    x = np.float32([-0.9, -0.4, -1e-9, 0, 1e-12, 1e-4, 0.6, 30])
    model = parse(f"g (float[8] x) => (float[8] y) {{ y = {op_type}(x) }}", opset=29)
    np.testing.assert_allclose(ipu_bridge.compile(model)(x), function(x), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_quantize_per_axis(dtype):
    operands = Const([0.5, 0.01, 2.0]), Const(np.array([0, 5, 100], dtype))
    check_op("QuantizeLinear", np.round(9 * normal(3, 8)) / 4, *operands, axis=-2, opset=21)


@pytest.mark.parametrize("length", [8, 7])
def test_dequantize_blocks(length):
    x, zero = (40 * normal(length, 3)).astype(np.int8), (9 * normal(2, 3)).astype(np.int8)
    check_op("DequantizeLinear", x, normal(2, 3), zero, axis=0, block_size=4, opset=21)


def test_dynamic_quantize():
    for x in (normal(4, 5), np.zeros(3, np.float32)):
        check_op("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_quantized_weight_stays_in_bytes(precision):
    body = "d = DequantizeLinear(w, s) y = MatMul(x, d)"
    weights = {"w": (30 * normal(64, 48)).astype(np.int8), "s": normal(48)}
    model = parse(f"g (float[2, 64] x) => (float[2, 48] y) {{ {body} }}", **weights)
    tolerance = 1e-5 if precision == "fp32" else 2e-3
    compiled = assert_matches(model, {"x": normal(2, 64)}, precision=precision, tolerance=tolerance)
    stored = [value.const_value for value in lowered_graph(compiled).initializers.values()]
    assert [t.dtype.numpy() for t in stored if t.size == 64 * 48] == [np.int8]
    assert lowered_ops(compiled)[0] == "Expand"
