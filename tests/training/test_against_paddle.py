from dataclasses import replace

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import LAMB, SGD, Adam, AdamW, Trainer
from tests.support import assert_close, normal

paddle = pytest.importorskip("paddle")
made = pytest.importorskip("tests.training.nets").made
F, optimizers, tensor = paddle.nn.functional, paddle.optimizer, paddle.to_tensor
CLIP = paddle.nn.ClipGradByGlobalNorm(0.5)
# Adam would make whole steps out of the rounding noise of a gradient that should be 0, such as
# that of attention's key bias. A larger epsilon keeps the comparison well conditioned.
PAIRS = {
    "sgd": (SGD(0.1, weight_decay=0.01), optimizers.SGD, {"weight_decay": 0.01}),
    "momentum": (SGD(0.05, momentum=0.9), optimizers.Momentum, {"momentum": 0.9}),
    "nesterov": (
        SGD(0.05, momentum=0.8, nesterov=True, weight_decay=0.02, max_grad_norm=0.5),
        optimizers.Momentum,
        {"momentum": 0.8, "use_nesterov": True, "weight_decay": 0.02, "grad_clip": CLIP},
    ),
    "adam": (
        Adam(0.01, epsilon=1e-4, weight_decay=0.1),
        optimizers.Adam,
        {"epsilon": 1e-4, "weight_decay": 0.1},
    ),
    "adamw": (
        AdamW(0.01, epsilon=1e-4, weight_decay=0.3),
        optimizers.AdamW,
        {"epsilon": 1e-4, "weight_decay": 0.3},
    ),
}


def assert_trains_alike(layer, batch, trainer, optimizer, loss, steps=20):
    for step in range(steps):
        x, labels = map(tensor, batch(step))
        expected = loss(layer(x), labels)
        assert trainer.step(x, labels) == pytest.approx(float(expected), abs=1e-3)
        expected.backward()
        optimizer.step()
        optimizer.clear_grad()
    state = layer.state_dict()
    assert len(trainer.weights) == len({value.name for value in state.values()})
    for name, weight in trainer.weights.items():
        np.testing.assert_allclose(weight, state[name].numpy(), rtol=0, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("net", "name"),
    [
        *(("conv", name) for name in PAIRS),
        ("encoder", "momentum"),
        ("encoder", "adamw"),
        ("lstm", "momentum"),
        ("lstm", "adam"),
    ],
)
def test_twenty_steps(net, name):
    (layer, batch), (ours, theirs, settings) = made(net), PAIRS[name]
    trainer = Trainer(layer, example_inputs=batch(0)[0], loss="cross_entropy", optimizer=ours)
    optimizer = theirs(ours.learning_rate, parameters=layer.parameters(), **settings)
    assert_trains_alike(layer, batch, trainer, optimizer, F.cross_entropy)
    layer.eval()
    x, labels = (array[:5] for array in batch(99))
    assert trainer.evaluate(x, labels) == pytest.approx(
        float(F.cross_entropy(layer(tensor(x)), tensor(labels))), abs=1e-3
    )


def test_lamb():
    layer, batch = made("lstm")
    ours = LAMB(0.02, epsilon=1e-4, weight_decay=0.1)
    trainer = Trainer(layer, example_inputs=batch(0)[0], loss="cross_entropy", optimizer=ours)
    theirs = optimizers.Lamb(0.02, 0.1, epsilon=1e-4, parameters=layer.parameters())
    assert_trains_alike(layer, batch, trainer, theirs, F.cross_entropy)


@pytest.mark.parametrize("name", PAIRS)
def test_a_parameters_own_learning_rate_and_regularizer(name):
    ours, theirs, settings = PAIRS[name]
    decay = None if name == "adamw" else paddle.regularizer.L2Decay(0.5)
    paddle.seed(0)
    layer = paddle.nn.Sequential(
        paddle.nn.Linear(4, 5, paddle.ParamAttr(learning_rate=0.25, regularizer=decay)),
        paddle.nn.Linear(5, 3, paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(0.0))),
    )

    def batch(step):
        return normal(8, 4, seed=step), normal(8, 3, seed=100 + step)

    trainer = Trainer(layer, example_inputs=batch(0)[0], loss="mse", optimizer=ours)
    optimizer = theirs(ours.learning_rate, parameters=layer.parameters(), **settings)
    assert_trains_alike(layer, batch, trainer, optimizer, F.mse_loss)


@pytest.mark.parametrize("name", PAIRS)
def test_the_mean_unscaled_gradient_is_clipped_before_decay_and_momentum(name):
    (layer, batch), (ours, theirs, settings) = made("lstm"), PAIRS[name]
    trainer = Trainer(
        layer,
        example_inputs=batch(0)[0][:2],
        loss="cross_entropy",
        optimizer=replace(ours, weight_decay=0.2, max_grad_norm=0.1),
        loss_scale=256,
        gradient_accumulation=2,
        replicas=2,
    )
    clip = paddle.nn.ClipGradByGlobalNorm(0.1)
    settings = settings | {"weight_decay": 0.2, "grad_clip": clip}
    optimizer = theirs(ours.learning_rate, parameters=layer.parameters(), **settings)
    assert_trains_alike(layer, batch, trainer, optimizer, F.cross_entropy, steps=5)


@pytest.mark.parametrize(
    ("name", "reference", "labels"),
    [
        ("mse", F.mse_loss, normal(4, 3)),
        ("l1", F.l1_loss, normal(4, 3)),
        ("binary_cross_entropy", F.binary_cross_entropy, np.float32(normal(4, 3) > 0)),
        (
            "binary_cross_entropy_with_logits",
            F.binary_cross_entropy_with_logits,
            np.float32(normal(4, 3) > 0),
        ),
        (
            "cross_entropy",
            lambda y, t: F.cross_entropy(y, t, ignore_index=1),
            np.array([[2], [1], [0], [1]]),
        ),
    ],
)
def test_losses(name, reference, labels):
    layer, x = paddle.nn.Sequential(paddle.nn.Linear(5, 3), paddle.nn.Sigmoid()), normal(4, 5)
    trainer = Trainer(layer, example_inputs=x, loss=name, optimizer=SGD(0.5), ignore_index=1)
    optimizer = optimizers.SGD(0.5, layer.parameters())
    assert_trains_alike(layer, lambda _: (x, labels), trainer, optimizer, reference, 5)


def test_a_loader_with_a_short_last_batch_and_weights_going_back(tmp_path):
    layer, batch = made("conv", rows=20)
    layer[0].weight.stop_gradient = True
    layer[1].eval()
    before = {name: value.numpy() for name, value in layer.state_dict().items()}
    loader = paddle.io.DataLoader(
        paddle.io.TensorDataset(list(map(tensor, batch(0)))), batch_size=8
    )
    trainer = Trainer(
        layer, example_inputs=batch(0)[0][:8], loss="cross_entropy", optimizer=SGD(0.1)
    )
    assert len(trainer.fit(loader, epochs=2)) == 6
    assert np.array_equal(layer[9].weight.numpy(), before["9.weight"])
    trainer.write_back()
    unchanged = {
        n for n, value in layer.state_dict().items() if np.array_equal(value.numpy(), before[n])
    }
    assert unchanged == {"0.weight", "1._mean", "1._variance"}
    layer.eval()
    x = batch(1)[0]
    assert_close(ipu_bridge.compile(trainer, batch_size=3)(x), layer(tensor(x)).numpy())
    trainer.export_onnx(tmp_path / "m.onnx")
    assert_close(ipu_bridge.compile(tmp_path / "m.onnx")(x[:8]), layer(tensor(x[:8])).numpy())


def test_saved_files_train_as_the_layer_does(tmp_path):
    layer, batch = made("conv")
    live = Trainer(layer, example_inputs=batch(0)[0], loss="cross_entropy", optimizer=SGD(0.1))
    paddle.jit.save(layer, str(tmp_path / "m"), [paddle.static.InputSpec([-1, 2, 8, 8])])
    saved = Trainer(tmp_path / "m", loss="cross_entropy", optimizer=SGD(0.1))
    for step in range(3):
        assert saved.step(*batch(step)) == pytest.approx(live.step(*batch(step)))
    saved.write_back(layer)
    assert_close(layer[1]._variance.numpy(), live.weights["1._variance"])


def test_half_precision_follows_full_precision():
    layer, batch = made("conv")
    full, half = (
        Trainer(
            layer,
            example_inputs=batch(0)[0],
            loss="cross_entropy",
            optimizer=SGD(0.01),
            precision=precision,
        )
        for precision in ("fp32", "fp16")
    )
    for step in range(5):
        assert 0 < abs(half.step(*batch(step)) - full.step(*batch(step))) < 0.02
