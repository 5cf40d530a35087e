"""ONNX files as exporters leave them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ipu_bridge
from ipu_bridge import SGD
from tests.support import assert_close, normal, parse
from tests.training.test_trainer import LABELS, X, net, trainer

NORM = {"s": normal(6), "t": normal(6), "m": normal(6), "u": abs(normal(6))}


@pytest.mark.parametrize(("producer", "separate"), [("pytorch", True), ("other", False)])
def test_weights_that_torch_merged_train_apart(producer, separate):
    model = net("c = Identity(b) d = Mul(a, c)")
    model.producer_name = producer
    learner = trainer(model)
    learner.step(X, LABELS)
    weights = learner.weights
    assert np.array_equal(weights["b"], weights.get("c", weights["b"])) != separate


def test_weights_that_torch_may_have_merged_are_named(caplog):
    model = net("d = Mul(a, b)")
    model.producer_name = "pytorch"
    trainer(model)
    assert "['b']" in caplog.text


def test_a_file_in_training_mode_gives_a_model_for_inference():
    body = "n{} = BatchNormalization{}(a, s, t, m, u) d = Dropout(n, half{})"
    plain = net(body.format("", "", ""), half=0.5, **NORM)
    text = body.format(", m1, u1", "<training_mode = 1>", ", on")
    given = ir.from_proto(net(text, half=0.5, on=True, **NORM))
    one, other = trainer(plain), trainer(given)
    assert one.step(X, LABELS) == other.step(X, LABELS)
    assert one.evaluate(X, LABELS) == other.evaluate(X, LABELS)
    assert_close(ipu_bridge.compile(other)(X), ipu_bridge.compile(one)(X))
    assert len(given.graph[1].outputs) == 3


def test_a_norm_that_rests_among_others_that_train_stays_so():
    text = "n, m1, u1 = BatchNormalization<training_mode = 1>(a, s, t, m, u) "
    text += "d = BatchNormalization(n, s, t, m2, u2)"
    weights = trainer(net(text, m2=normal(6), u2=NORM["u"] + 1, **NORM)).weights
    assert weights.keys() & {"m", "u", "m2", "u2"} == {"m", "u"}


@pytest.mark.parametrize("as_nodes", [False, True])
@pytest.mark.parametrize(("width", "trained"), [(1, {"w", "c"}), (3, {"w"})])
def test_one_number_is_a_bias_only_of_one_channel(width, trained, as_nodes):
    text = "g (float[8, 4] x) => (y) { p = MatMul(x, w) y = Add(p, c) }"
    model = parse(text, w=normal(4, width), c=[3.0])
    while as_nodes and model.graph.initializer:
        data = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [data.name], value=data))
    assert trainer(model, loss="mse").weights.keys() == trained


def test_a_float16_file_has_its_loss_scaled():
    text = "g (float16[2] x) => (y) { p = Mul(x, w) y = Mul(p, x) }"
    learner = trainer(parse(text, w=np.ones(2, "f2")), SGD(1e4), loss="output")
    learner.step(np.float16([1e-4] * 2))
    assert 1 - learner.weights["w"][0] == pytest.approx(5e-5, rel=0.05)


def test_quantisation_after_a_trained_weight_is_refused():
    model = net("q = QuantizeLinear(a, step) d = DequantizeLinear(q, step)", step=0.1)
    with pytest.raises(ipu_bridge.CompileError, match="straight through"):
        trainer(model)
    assert trainer(model, frozen="[wb]").weights.keys() == {"v"}


@pytest.mark.parametrize("alpha", [0.0, -0.5])
def test_popart_gets_no_leaky_relu_whose_result_hides_its_side(alpha):
    learner = trainer(net(f"d = LeakyRelu<alpha = {alpha}>(a)", rows=8))
    assert "LeakyRelu" not in {node.op_type for node in learner._current().segments[0].model.graph}
    same = trainer(net("d = PRelu(a, k)", k=[alpha] * 6), frozen="k")
    assert learner.fit([(X, LABELS)] * 3) == pytest.approx(same.fit([(X, LABELS)] * 3))


@pytest.mark.parametrize(
    ("name", "number", "is_named"),
    [
        *(("logit_scale", 2.6592, True), ("gain", 1.0, True), ("gate", 0.0, True)),
        *(("block.alpha", 0.5, True), ("tiny", 1e-5, False), ("scale", 48**-0.5, False)),
        *(("six", 6.0, False), ("val_7", 2.6592, False), ("norm.eps", 0.01, False)),
    ],
)
def test_one_number_that_looks_like_a_parameter_is_named(name, number, is_named, caplog):
    model = net("d = Mul(a, k)", k=number)
    model.graph.node[1].input[1] = model.graph.initializer[-1].name = name
    trainer(model, frozen=name)
    assert "one element" not in caplog.text
    assert name not in trainer(model).weights
    assert (f"not trained: {name}." in caplog.text) == is_named
