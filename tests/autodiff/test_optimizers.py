"""The updates that neither torch nor Paddle has, against their equations in float64."""

import numpy as np
import pytest

from ipu_bridge import LAMB, SGD, AdamW, OptionError, RMSprop, Trainer
from tests.support import normal, parse

START = {"w": normal(4, 3), "b": np.zeros(3, np.float32)}
LINEAR = parse("g (float[N, 4] x) => (y) { y = Gemm(x, w, b) }", **START)


def adam_direction(o, w, gradient, state, t):
    state["m"] = m = o.beta1 * state.get("m", 0) + (1 - o.beta1) * gradient
    state["v"] = v = o.beta2 * state.get("v", 0) + (1 - o.beta2) * gradient**2
    if o.bias_correction:
        m, v = m / (1 - o.beta1**t), v / (1 - o.beta2**t)
    return m / (np.sqrt(v) + o.epsilon) + o.weight_decay * w


def adamw(o, w, gradient, state, t):
    return o.rate_at(t - 1) * adam_direction(o, w, gradient, state, t)


def lamb(o, w, gradient, state, t):
    direction, norm = adam_direction(o, w, gradient, state, t), np.linalg.norm(w)
    if o.max_weight_norm is not None:
        norm = min(norm, o.max_weight_norm)
    return o.rate_at(t - 1) * direction * (norm / np.linalg.norm(direction) if norm else 1)


def tf_rmsprop(o, w, gradient, state, t):
    gradient = gradient + o.weight_decay * w
    state["square"] = variance = o.alpha * state.get("square", 1) + (1 - o.alpha) * gradient**2
    if o.centered:
        state["mean"] = o.alpha * state.get("mean", 0) + (1 - o.alpha) * gradient
        variance = variance - state["mean"] ** 2
    step = o.rate_at(t - 1) * gradient / np.sqrt(variance + o.epsilon)
    state["velocity"] = o.momentum * state.get("velocity", 0) + step
    return state["velocity"]


def dampened(o, w, gradient, state, t):
    gradient = gradient + o.weight_decay * w
    state["v"] = v = o.momentum * state.get("v", 0) + (1 - o.dampening) * gradient
    return o.rate_at(t - 1) * (gradient + o.momentum * v if o.nesterov else v)


def falling(step):
    return 0.1 / (1 + step)


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        (LAMB(falling), lamb),
        (LAMB(0.05, 0.8, 0.9, 1e-2, weight_decay=0, max_weight_norm=0.5), lamb),
        (LAMB(0.05, weight_decay=0.3, bias_correction=False), lamb),
        (LAMB(0.05, max_weight_norm=0), lamb),
        (AdamW(falling, bias_correction=False), adamw),
        (RMSprop(falling, 0.9, 0.1, tf_variant=True), tf_rmsprop),
        (RMSprop(falling, 0.9, 0.1, 0.8, True, weight_decay=0.1, tf_variant=True), tf_rmsprop),
        (SGD(falling, dampening=0.3, weight_decay=0.1), dampened),
        (SGD(falling, 0.8, dampening=0.3, weight_decay=0.1), dampened),
        (SGD(falling, 0.8, True, dampening=0.3), dampened),
    ],
)
def test_an_update_follows_its_equations(optimizer, change):
    trainer = Trainer(LINEAR, loss="mse", optimizer=optimizer)
    weights, states = {name: np.float64(x) for name, x in START.items()}, {"w": {}, "b": {}}
    for t in range(1, 11):
        x, y = normal(8, 4, seed=t), normal(8, 3, seed=100 + t)
        trainer.step(x, y)
        error = 2 * (x @ weights["w"] + weights["b"] - y) / y.size
        for name, gradient in {"w": x.T @ error, "b": error.sum(0)}.items():
            weights[name] -= change(optimizer, weights[name], gradient, states[name], t)
    for name, expected in weights.items():
        np.testing.assert_allclose(trainer.weights[name], expected, rtol=0, atol=1e-5)


def test_lamb_leaves_a_weight_whose_step_is_zero():
    trainer = Trainer(LINEAR, loss="mse", optimizer=LAMB(0.1, weight_decay=0))
    trainer.step(np.zeros((8, 4), np.float32), normal(8, 3))
    np.testing.assert_array_equal(trainer.weights["w"], START["w"])


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (SGD, "dampening", 2),
        (AdamW, "bias_correction", 0),
        (LAMB, "max_weight_norm", -1),
        (RMSprop, "alpha", 1.5),
        (RMSprop, "centered", "yes"),
    ],
)
def test_a_bad_setting_is_named(kind, setting, value):
    with pytest.raises(OptionError, match=setting):
        kind(**{setting: value})
