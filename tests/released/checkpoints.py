"""The training runs of the stored checkpoints. Each was saved after `SAVED_AT` batches."""

from pathlib import Path

import numpy as np
import pytest

import ipu_bridge
from tests.support import normal, parse

FOLDER = Path(__file__).parent / "checkpoints_v1"
SAVED_PADDLE = Path(__file__).parents[1] / "frontends" / "paddle" / "saved"
SAVED_AT = 3


def batches(*shape):
    rng = np.random.default_rng(0)
    return [(normal(*shape, seed=seed), rng.integers(0, 4, shape[0])) for seed in range(7)]


def onnx_momentum(seed=0):
    """The scalar and the mask are initializers, but not weights."""
    text = """g (float[6,5] x) => (float[6,4] y) {
        a = Gemm(x, w1, b1) h = Tanh(a) p = MatMul(h, w2) s = Mul(p, half) m = Add(s, b2)
        y = Max(m, mask)
    }"""
    weights = {"w1": normal(5, 7), "b1": normal(7), "w2": normal(7, 4), "b2": normal(4)}
    source = parse(text, half=0.5, mask=[-1e9] * 4, **weights)
    optimizer = ipu_bridge.SGD(0.1, momentum=0.9, weight_decay=0.01)
    trainer = ipu_bridge.Trainer(source, loss="cross_entropy", optimizer=optimizer, seed=seed)
    return trainer, batches(6, 5)


def onnx_batch_norm(seed=0):
    text = """g (float[6,2,3,3] x) => (float[6,4] y) {
        c = Conv(x, stem) n = BatchNormalization(c, scale, bias, mean, variance)
        r = Tanh(n) f = Flatten(r) y = MatMul(f, head)
    }"""
    statistics = {"mean": normal(3, seed=2), "variance": 1 + normal(3, seed=3) ** 2}
    weights = {"stem": normal(3, 2, 2, 2), "scale": normal(3), "bias": normal(3, seed=1)}
    source = parse(text, head=normal(12, 4), **weights, **statistics)
    trainer = ipu_bridge.Trainer(
        source, loss="cross_entropy", optimizer=ipu_bridge.Adam(0.01), frozen="stem", seed=seed
    )
    return trainer, batches(6, 2, 3, 3)


def onnx_dropout(seed=0):
    """Its masks and its learning rate depend on the stored seed and count of steps."""
    text = """g (float[3,5] x) => (float[3,4] y) {
        a = MatMul(x, w1) d = Dropout(a, ratio) y = MatMul(d, w2)
    }"""
    source = parse(text, w1=normal(5, 7), w2=normal(7, 4), ratio=0.25)
    optimizer = ipu_bridge.AdamW(lambda step: 0.05 * 0.8**step, max_grad_norm=1.0)
    trainer = ipu_bridge.Trainer(
        source, loss="cross_entropy", optimizer=optimizer, gradient_accumulation=2, seed=seed
    )
    return trainer, batches(6, 5)


def paddle_file(path, seed):
    optimizer = ipu_bridge.SGD(0.1, momentum=0.9, nesterov=True)
    trainer = ipu_bridge.Trainer(path, loss="cross_entropy", optimizer=optimizer, seed=seed)
    return trainer, batches(6, 2, 4, 4)


def paddle_pir(seed=0):
    return paddle_file(SAVED_PADDLE / "pir" / "model.json", seed)


def paddle_legacy(seed=0):
    return paddle_file(SAVED_PADDLE / "legacy" / "model.pdmodel", seed)


def paddle_layer(seed=0):
    nn = pytest.importorskip("paddle").nn
    layer = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1D(7), nn.Tanh(), nn.Linear(7, 4))
    for index, (name, parameter) in enumerate(layer.state_dict().items()):
        value = normal(*parameter.shape, seed=index)
        parameter.set_value(1 + value**2 if "variance" in name else value)
    layer[0].bias.stop_gradient = True
    trainer = ipu_bridge.Trainer(
        layer,
        example_inputs=normal(6, 5),
        loss="cross_entropy",
        optimizer=ipu_bridge.Adam(0.01),
        seed=seed,
    )
    return trainer, batches(6, 5)


SEED = 11
STEPPED = (onnx_momentum, onnx_batch_norm, paddle_pir, paddle_legacy, paddle_layer)
INTERRUPTED = onnx_dropout  # saved by a `fit` that was stopped
RUNS = {run.__name__: run for run in (*STEPPED, INTERRUPTED)}
