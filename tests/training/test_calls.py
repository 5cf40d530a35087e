"""Several updates in one call, and what a step shows beside its loss."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import SGD, Adam
from tests.support import assert_close, normal, onnx_runtime, parse
from tests.training.test_trainer import (
    LABELS,
    NORMED,
    WEIGHTS,
    X,
    assert_same_weights,
    net,
    trainer,
)


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation": 2}, {"replicas": 2}])
def test_a_call_of_three_updates_equals_three_calls(options):
    one, three = trainer(NORMED, **options), trainer(NORMED, batches_per_step=3, **options)
    x, labels = normal(24, 4), np.arange(24) % 3
    for _ in range(2):
        losses = list(map(one.step, np.split(x, 3), np.split(labels, 3)))
        assert three.step(x, labels) == pytest.approx(np.mean(losses))
    assert three.steps == 6
    assert_same_weights(three, one, 1e-6)
    assert three.evaluate(X, LABELS) == pytest.approx(one.evaluate(X, LABELS))


def test_a_calls_first_learning_rate_holds_for_all_its_updates():
    called = trainer(optimizer=Adam(lambda step: 0.1 / (1 + step)), batches_per_step=2)
    stepped = trainer(optimizer=Adam(lambda step: 0.1 / (1 + step - step % 2)))
    for _ in range(2):
        called.step(X, LABELS)
        stepped.step(X[:4], LABELS[:4])
        stepped.step(X[4:], LABELS[4:])
    assert_same_weights(called, stepped, 1e-6)


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation": 2}, {"replicas": 4}])
def test_outputs_are_those_before_the_update_and_send_no_gradient(options):
    text = """g (float[N,4] x) => (y, loss, best) {
        a = Gemm(x, w, b) d = Relu(a) y = MatMul(d, v) loss = Floor(a) best = ArgMax<axis=1>(y)
    }"""
    model = parse(text, **WEIGHTS)
    showing, plain = trainer(model, keep_outputs=True, **options), trainer(**options)
    assert showing.step(X, LABELS) == pytest.approx(plain.step(X, LABELS))
    assert list(showing.outputs) == ["y", "loss", "best"]
    for got, expected in zip(showing.outputs.values(), onnx_runtime(model, {"x": X}), strict=True):
        assert got.dtype == expected.dtype
        assert_close(got, expected, 1e-5)
    assert_same_weights(showing, plain, 1e-6)


def test_outputs_lose_their_padding():
    text = "g (float[2,T,4] x) => (y, z) { y = MatMul(x, w) z = Transpose<perm=[1,0,2]>(y) }"
    model, x = parse(text, w=WEIGHTS["w"]), normal(2, 5, 4)
    learner = trainer(model, loss="mse", buckets={"T": [8]}, keep_outputs=True)
    learner.step(x, normal(2, 5, 6))
    for got, expected in zip(learner.outputs.values(), onnx_runtime(model, {"x": x}), strict=True):
        assert_close(got, expected, 1e-5)


def test_a_loss_by_name_keeps_the_models_outputs_too():
    model = net("d = Relu(a) s = Mul(d, d)")
    learner = trainer(model, loss="s", keep_outputs=True)
    assert learner.step(X) == pytest.approx(learner.outputs["s"].mean())
    assert_close(learner.outputs["y"], onnx_runtime(model, {"x": X})[0], 1e-5)


def test_gradients_come_by_micro_batch_without_the_loss_scale():
    learner = trainer(
        optimizer=SGD(1), keep_gradients="v", gradient_accumulation=2, loss_scale=64, loss="mse"
    )
    targets = normal(8, 3)
    learner.step(X, targets)
    hidden = np.maximum(X @ WEIGHTS["w"] + WEIGHTS["b"], 0)
    errors = 2 * (hidden @ WEIGHTS["v"] - targets) / 12
    expected = np.concatenate([hidden[:4].T @ errors[:4], hidden[4:].T @ errors[4:]])
    assert_close(learner.gradients["v"], expected, 1e-5)


def test_wrong_arguments_are_named():
    with pytest.raises(ipu_bridge.OptionError, match="'u' is not a weight"):
        trainer(keep_gradients="u").step(X, LABELS)
    with pytest.raises(ipu_bridge.OptionError, match="torch scheduler"):
        trainer(scheduler=object())
