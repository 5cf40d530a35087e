import ml_dtypes
import numpy as np
import pytest

from ipu_bridge.dialect.values import constant
from tests.lowering.microsoft.support import check, levels, refused
from tests.support import Const, lowered_graph, normal

BYTES = pytest.mark.parametrize("element", [np.uint8, np.int8])


def grid(element, step, zero=7):
    """A scale and a zero point near the middle of the range."""
    return Const(step), Const(element(np.iinfo(element).min + 128 + zero))


def quantized(element, *shape, step=0.0213, seed=0):
    return levels(element, *shape, seed=seed), *grid(element, step, -seed)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("depth", "zeros"), [(64, None), (80, "packed"), (96, "packed")])
def test_matmul_n_bits(bits, depth, zeros):
    blocks = -(-depth // 32)
    packed = Const(levels(np.uint8, 40, blocks, 4 * bits))
    zeros = zeros and Const(levels(np.uint8, 40, -(-blocks * bits // 8)))
    operands = (
        normal(2, 3, depth),
        packed,
        Const(normal(40, blocks)),
        zeros,
        None,
        Const(normal(40)),
    )
    check("MatMulNBits", *operands, K=depth, N=40, bits=bits, block_size=32)


def test_matmul_n_bits_with_float_zero_points_keeps_its_weights_packed():
    packed = levels(np.uint8, 64, 2, 32)
    operands = (normal(3, 128), Const(packed), Const(normal(128)), Const(normal(128, seed=1) + 8))
    graph = lowered_graph(check("MatMulNBits", *operands, K=128, N=64, block_size=64))
    stored = [constant(value) for node in graph for value in node.inputs]
    assert max(data.nbytes for data in stored if data is not None) == packed.nbytes


def test_what_matmul_n_bits_lacks_is_refused():
    operands = (normal(1, 32), levels(np.uint8, 4, 1, 16), normal(4))
    sizes = {"K": 32, "N": 4, "block_size": 32}
    refused("g_idx", "MatMulNBits", *operands, None, np.zeros(32, np.int32), **sizes)
    refused("3 bits", "MatMulNBits", *operands, bits=3, **sizes)
    refused("weights have the shape", "MatMulNBits", *operands, bits=8, **sizes)


INDICES = np.int64([[0, 19], [-2, 3]])


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_packed_bytes(bits, with_zeros):
    zeros = Const(levels(np.uint8, 200, -(-3 * bits // 8))) if with_zeros else None
    operands = (Const(levels(np.uint8, 200, 6 * bits)), INDICES, Const(normal(200, 3)), zeros)
    check("GatherBlockQuantized", *operands, bits=bits, block_size=16)


@pytest.mark.parametrize(("gather_axis", "axis"), [(0, 1), (1, 0), (0, 0)])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("element", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_from_nibbles(element, with_zeros, gather_axis, axis):
    blocks = (40, 3) if axis else (3, 40)
    table = Const(levels(np.uint8, 40, 40).astype(element))
    zeros = Const(levels(np.uint8, *blocks).astype(element)) if with_zeros else None
    attrs = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": axis}
    check("GatherBlockQuantized", table, INDICES, Const(normal(*blocks)), zeros, **attrs)


@BYTES
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_binary_operators(op_type, element):
    right = quantized(element, 5, step=0.01371, seed=1)
    check(op_type, *quantized(element, 4, 5), *right, *grid(element, 0.02917))


def test_sums_on_a_tie_round_as_in_onnx_runtime():
    """These are the scales that calibration gives the `erf(x) + 1` of a Gelu."""
    one = (Const(np.uint8(255)), *grid(np.uint8, 1 / 255, -128))
    erf = (np.arange(256, dtype=np.uint8), *grid(np.uint8, 2 / 255, 0))
    check("QLinearAdd", *erf, *one, *grid(np.uint8, 2 / 255, -128))


@BYTES
@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.17}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "channels_last": 1}),
    ],
)
def test_unary_operators(op_type, attrs, element):
    check(op_type, *quantized(element, 2, 3, 5, 5), *grid(element, 0.01171), **attrs)


@BYTES
def test_a_zero_point_may_be_left_out(element):
    check(
        "QLinearLeakyRelu",
        levels(element, 9),
        Const(0.0213),
        None,
        *grid(element, 0.01171),
        alpha=0.17,
    )


@BYTES
@pytest.mark.parametrize(
    "attrs", [{"opset": 11}, {"opset": 11, "axis": 1}, {"opset": 13, "axis": 1}]
)
@pytest.mark.parametrize("step", [1 / 256, 0.0047])
def test_softmax(element, attrs, step):
    check("QLinearSoftmax", *quantized(element, 2, 3, 4), *grid(element, step, -128), **attrs)


@BYTES
def test_concat_and_where(element):
    a, b = quantized(element, 2, 3), quantized(element, 2, 3, step=0.01371, seed=1)
    check("QLinearConcat", *grid(element, 0.01917), *a, *b, axis=-1)
    check("QLinearWhere", normal(2, 3) > 0, *a, *b, *grid(element, 0.01917))


@pytest.mark.parametrize("result", [(), grid(np.uint8, 0.0517)])
@pytest.mark.parametrize("columns", [(), (4,)])
def test_gemm(columns, result):
    steps = Const(np.asarray(abs(normal(*columns)) / 50))
    b = (Const(levels(np.uint8, 4, 5)), steps, Const(levels(np.uint8, *columns)))
    c = Const(np.int32([900, -700, 0, 4000]))
    check("QGemm", *quantized(np.uint8, 5, 3), *b, c, *result, transA=1, transB=1, alpha=0.7)


def test_sixteen_bit_levels():
    parameters = (Const(0.0001), Const(np.uint16(30000)))
    check("QuantizeLinear", normal(3, 4), *parameters)
    check("DequantizeLinear", levels(np.uint16, 3, 4), *parameters)


@BYTES
@pytest.mark.parametrize("columns", [(), (4,)])
def test_products_with_float_results(element, columns):
    # Halved weights cannot saturate ONNX Runtime's sums on processors without VNNI.
    b, bias = Const(levels(element, 300, 4) // 2), Const(normal(4))
    step, zero = Const(np.asarray(normal(*columns) / 50)), Const(levels(element, *columns) // 2)
    check("DynamicQuantizeMatMul", normal(2, 3, 300), b, step, zero, bias)
    a = levels(np.uint8, 2, 3, 300)
    check("MatMulIntegerToFloat", a, b, np.float32(0.02), step, np.uint8(99), zero, bias)


@pytest.mark.parametrize("columns", [(), (12,)])
@pytest.mark.parametrize(
    ("steps", "tolerance"),
    # Only from the second step on is there a hidden state for ONNX Runtime to round.
    [(1, 1e-5), (6, 1e-2)],
)
def test_lstm(steps, tolerance, columns):
    weights = [Const(levels(np.int8, 2, rows, 12) // 2) for rows in (5, 3)]
    zero = Const(np.zeros((2, *columns), np.int8))
    scales = [Const(abs(normal(2, *columns, seed=seed)) / 100) for seed in range(2)]
    operands = (normal(steps, 2, 5), *weights, Const(normal(2, 24)), None, None, None, None)
    operands += (scales[0], zero, scales[1], zero)
    attrs = {"hidden_size": 3, "direction": "bidirectional", "results": ["y", "hidden", "memory"]}
    check("DynamicQuantizeLSTM", *operands, tolerance=tolerance, **attrs)
