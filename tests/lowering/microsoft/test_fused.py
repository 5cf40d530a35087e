import numpy as np
import pytest

from tests.lowering.microsoft.support import check, levels, refused
from tests.support import Const, normal

X, ROW, OTHER = normal(2, 3, 4), normal(4), normal(4, seed=1)


@pytest.mark.parametrize(
    ("op_type", "operands", "attrs"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("FusedMatMul", [X, normal(2, 5, 4)], {"transB": 1, "alpha": 0.3}),
        ("FusedMatMul", [X, normal(3, 5)], {"transA": 1}),
        ("FusedMatMul", [X, normal(4, 3, 5)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [X, normal(2, 3, 5)], {"transBatchA": 1, "transA": 1, "transBatchB": 1}),
        ("FusedMatMul", [X, ROW], {}),
        ("SkipLayerNormalization", [X, X**2, ROW], {}),
        ("SkipLayerNormalization", [X, normal(3, 4), ROW, OTHER, -ROW], {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, X**2, ROW, OTHER], {"epsilon": 0.1}),
    ],
)
def test_fused_operators(op_type, operands, attrs):
    results = ["y", "", "", "sum"] if op_type.startswith("Skip") else ["y"]
    check(op_type, *operands, results=results, **attrs)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 0.3, "gamma": 1.4}),
    ],
)
def test_fused_gemm(activation, parameters):
    attrs = {f"activation_{name}": number for name, number in parameters.items()}
    operands = (normal(3, 5), Const(normal(4, 5)), ROW)
    check("FusedGemm", *operands, transB=1, alpha=0.5, beta=2.0, activation=activation, **attrs)


@pytest.mark.parametrize("residual", [None, normal(1, 4, 3, 3)])
@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"activation": "Relu"},
        {"activation": "HardSwish"},
        {"activation": "Clip", "activation_params": [-0.5, 2.0]},
        {"activation": "LeakyRelu", "activation_params": [0.2]},
        {"activation": "HardSigmoid", "activation_params": [0.2, 0.4]},
    ],
)
def test_fused_conv(attrs, residual):
    operands = (normal(1, 4, 5, 5), Const(normal(4, 2, 3, 3)), Const(ROW), residual)
    check("FusedConv", *operands, group=2, pads=[1] * 4, strides=[2, 2], **attrs)


def test_an_unknown_activation_is_refused():
    refused("'Cube' is not one of", "FusedGemm", normal(3, 4), normal(4, 4), activation="Cube")


TOKENS, SEGMENTS = np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[0, 1, 1], [0, 0, 1]])
MASK = np.int32([[1, 0, 1], [1, 0, 0]])


@pytest.mark.parametrize("positions", [None, np.int32([[4, 0, 2]]), TOKENS // 2])
@pytest.mark.parametrize(("segments", "mask"), [(SEGMENTS, MASK), (None, None)])
def test_embeddings(segments, mask, positions):
    segment_table = None if segments is None else Const(normal(2, 4))
    tables = (Const(normal(9, 4)), Const(normal(5, 4)), segment_table)
    operands = (TOKENS, segments, *tables, Const(ROW), Const(OTHER), mask, positions)
    check("EmbedLayerNormalization", *operands, results=["y", "lengths", "sum"], epsilon=0.1)


def test_more_tokens_than_positions_are_refused():
    operands = (TOKENS, None, normal(9, 4), normal(2, 4), None, ROW, OTHER)
    refused("3 tokens, but .* 2 positions", "EmbedLayerNormalization", *operands)


@pytest.mark.parametrize("element", [np.uint8, np.int8])
def test_quantised_embeddings(element):
    weights = [Const(levels(element, *shape)) for shape in [(300, 4), (5, 4), (2, 4), (4,), (4,)]]
    steps = [Const(0.01 * count) for count in range(1, 6)]
    zeros = [Const(element(20 * count)) for count in range(1, 6)]
    operands = (TOKENS, SEGMENTS, *weights, MASK, *steps, *zeros)
    check("QEmbedLayerNormalization", *operands, results=["y", "lengths"], epsilon=0.1)
