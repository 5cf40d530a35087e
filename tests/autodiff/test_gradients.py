"""Every gradient rule against finite differences of ONNX Runtime on the source model."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ipu_bridge
from ipu_bridge.autodiff.registry import RULES
from ipu_bridge.lowering import pipeline
from tests.support import Const, normal, one_node, onnx_runtime

X, IMAGE = normal(3, 4), normal(2, 4, 5, 6)
UNIT, POSITIVE, ROWS = np.tanh(X) * 0.8, abs(X) + 0.5, np.array([[2, 0, 1, 2]])
DISTINCT = np.random.default_rng(0).permutation(240).reshape(IMAGE.shape).astype("f4") / 10


def recurrent(op_type, gates, states, **attrs):
    shapes = [(4, 2, 3), (1, gates * 2, 3), (1, gates * 2, 2), (1, gates * 4)]
    initial = [normal(1, 2, 2, seed=i) for i in range(states)]
    return [
        op_type,
        *(normal(*s) for s in shapes),
        None,
        *initial,
        {"hidden_size": 2, "outputs": 1 + states, **attrs},
    ]


UNARY = "Abs Asinh Atan Cos Cosh Elu Erf Exp Gelu HardSigmoid LeakyRelu Neg Relu Selu Sigmoid Sin "
UNARY += "Sinh Softplus Softsign Tanh ThresholdedRelu Softmax LogSoftmax Transpose"
CASES = [
    *([op, X] for op in UNARY.split()),
    *([op, UNIT] for op in ("Acos", "Asin", "Atanh", "Tan")),
    *([op, POSITIVE] for op in ("Log", "Reciprocal", "Sqrt")),
    *([op, X, normal(2, 1, 4) + 0.1] for op in ("Add", "Sub", "Mul", "Max", "Min")),
    *([op, X, Const([0])] for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")),
    ["Acosh", POSITIVE + 1],
    ["Gelu", X, {"approximate": "tanh"}],
    ["Swish", X, {"opset": 24}],
    ["Div", X, POSITIVE[0]],
    ["Pow", POSITIVE, UNIT],
    ["Pow", X * (X > -1), Const(2.0)],
    ["Mod", X, Const(0.7), {"fmod": 1}],
    ["Clip", X, Const(-0.5), Const(0.4)],
    ["Where", Const(X > 0), X, normal(4)],
    ["ReduceProd", X * (abs(X) > 0.4), Const([1]), {"keepdims": 0}],
    ["CumSum", X, Const(1), {"exclusive": 1}],
    ["TopK", X, Const([2]), {"outputs": 2}],
    ["Reshape", X, Const([2, 6])],
    ["Expand", normal(3, 1), Const([2, 3, 4])],
    ["Tile", X, Const([2, 3])],
    ["Concat", X, normal(3, 2), {"axis": 1}],
    ["Split", X, Const([1, 3]), {"axis": 1, "outputs": 2}],
    ["Slice", IMAGE, Const([4, 1]), Const([0, 6]), Const([2, 3]), Const([-2, 3])],
    *(["Pad", X, Const([1, 2, 0, 1]), {"mode": mode}] for mode in ("constant", "reflect", "edge")),
    *(
        ["Resize", IMAGE, None, Const([1, 1, 2, 3.0]), {"mode": mode}]
        for mode in ("nearest", "linear")
    ),
    ["Gather", IMAGE, Const(ROWS), {"axis": 1}],
    *(
        ["ScatterElements", X, Const(ROWS), normal(1, 4), {"reduction": r}]
        for r in ("none", "add", "max")
    ),
    ["MatMul", normal(2, 1, 3, 4), normal(3, 4, 2)],
    ["Gemm", X, normal(4, 2), normal(2)],
    ["Gemm", X, normal(2, 4), {"transB": 1}],
    ["Conv", IMAGE, normal(3, 4, 3, 2), normal(3), {"pads": [1, 0, 2, 1], "strides": [2, 3]}],
    ["Conv", IMAGE, normal(6, 2, 2, 2), {"group": 2, "dilations": [2, 3], "strides": [2, 1]}],
    ["Conv", IMAGE, normal(2, 4, 2, 2), {"dilations": [2, 3], "strides": [2, 1]}],
    ["Conv", IMAGE[0], normal(2, 5, 3), {"pads": [1, 2], "strides": [2]}],
    ["Conv", IMAGE[None], normal(3, 2, 2, 1, 3)],
    ["MaxPool", DISTINCT[..., :4, :6], {"kernel_shape": [2, 3], "strides": [2, 3]}],
    ["Conv", IMAGE[0], normal(5, 1, 3), {"group": 5, "pads": [1, 1]}],
    [
        "ConvTranspose",
        IMAGE,
        normal(4, 3, 3, 2),
        normal(6),
        {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1], "output_padding": [1, 2]},
    ],
    *(
        [op, DISTINCT, {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}]
        for op in ("MaxPool", "AveragePool")
    ),
    *([op, DISTINCT] for op in ("GlobalMaxPool", "GlobalAveragePool")),
    ["LayerNormalization", X, normal(4), normal(4, seed=1)],
    ["GroupNormalization", IMAGE, normal(4), normal(4, seed=1), {"num_groups": 2, "opset": 21}],
    recurrent("RNN", 1, 1),
    recurrent("LSTM", 4, 2),
    recurrent("GRU", 3, 1),
    recurrent("GRU", 3, 1, linear_before_reset=1),
]
REWRITTEN = {"Acosh", "Asinh", "Atanh", "CumSum", "Sinh", "Softplus"}


def with_loss(case):
    """The case's arrays as weights, and as loss a fixed random sum of its results."""
    op_type, *operands = case
    attrs = operands.pop() if isinstance(operands[-1], dict) else {}
    operands = [np.float32(o) if isinstance(o, np.ndarray) else o for o in operands]
    model, weights = one_node(op_type, *operands, **attrs)
    results, graph = onnx_runtime(model, weights), model.graph
    frozen = [tensor.name for tensor in graph.initializer]
    mixes = [normal(*y.shape, seed=7) for y in results if y.dtype.kind == "f"]
    for i, mix in enumerate(mixes):
        graph.initializer.append(numpy_helper.from_array(mix, f"mix{i}"))
        graph.node.append(onnx.parser.parse_node(f"p{i} = Mul(y{i}, mix{i})"))
        graph.node.append(onnx.parser.parse_node(f"s{i} = ReduceSum<keepdims = 0>(p{i})"))
    graph.node.append(onnx.helper.make_node("Sum", [f"s{i}" for i in range(len(mixes))], ["total"]))
    reference = one_node(op_type, *operands, **attrs)[0]
    del graph.input[:]
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    trainer = ipu_bridge.Trainer(
        model, loss="total", optimizer=ipu_bridge.SGD(1), frozen=[*frozen, "mix*"]
    )

    def loss(values):
        return sum(
            np.vdot(np.float64(y), mix)
            for y, mix in zip(onnx_runtime(reference, values), mixes, strict=False)
        )

    return trainer, weights, loss


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_against_finite_differences(case):
    trainer, weights, loss = with_loss(case)
    assert trainer.step(()) == pytest.approx(loss(weights), rel=1e-4, abs=1e-4)
    for name, before in weights.items():
        gradient = np.float64(before) - trainer.weights[name]
        for seed in range(3):
            move = np.sign(normal(*before.shape, seed=seed + 10)) * np.float32(2**-9)
            slope = (
                loss(weights | {name: before + move}) - loss(weights | {name: before - move})
            ) / 2
            assert np.vdot(gradient, move) == pytest.approx(
                slope, abs=2e-3 * np.linalg.norm(gradient) * 2**-9
            )


@pytest.mark.parametrize("case", [c for c in CASES if c[0] in REWRITTEN], ids=lambda case: case[0])
def test_operators_that_the_lowering_rewrites(case, monkeypatch):
    monkeypatch.setattr(pipeline, "accurate_forms", lambda graph, training: None)
    test_against_finite_differences(case)


@pytest.mark.parametrize("op_type", ["Softplus", "Asinh", "Atanh", "Sinh"])
def test_a_rewritten_function_has_its_slope_at_zero(op_type):
    test_against_finite_differences([op_type, np.zeros(4)])


def test_the_gradient_of_top_k_goes_to_the_first_of_equal_elements():
    trainer, _, _ = with_loss(["TopK", np.zeros(5), Const([2]), {"outputs": 2}])
    trainer.step(())
    assert np.flatnonzero(trainer.weights["x0"]).tolist() == [0, 1]


def test_every_rule_has_a_case():
    covered = {
        node.op_type
        for case in CASES
        for node in with_loss(case)[0]._current().segments[0].model.graph
    }
    covered |= REWRITTEN | {"TopK"}  # in training, TopK becomes a Sort, whose rule it shares
    # These are checked against Paddle, and by the tests of half precision and Dropout.
    assert RULES.keys() - covered <= {"BatchNormalization", "Dropout", "Cast", "Identity"}
