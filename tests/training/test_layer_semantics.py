"""What a Paddle layer means in training beyond its forward values is followed, or else refused."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import SGD, Trainer
from tests.support import assert_close, normal

paddle = pytest.importorskip("paddle")
nn, F, tensor = paddle.nn, paddle.nn.functional, paddle.to_tensor
X = normal(6, 4)


class Net(nn.Layer):
    def __init__(self, function, part=None):
        super().__init__()
        paddle.seed(0)
        self.function, self.a, self.b, self.part = function, nn.Linear(4, 4), nn.Linear(4, 4), part
        self.register_buffer("state", paddle.ones([4]))

    def forward(self, x):
        return self.function(self, x)


def trainer(layer, x=X, **options):
    return Trainer(layer, example_inputs=x, **{"loss": "mse", "optimizer": SGD(0.1)} | options)


def resting(layer):
    layer.eval()
    return layer


def through(net, x):
    return net.part(net.a(x))


def backbone(net, x):
    with paddle.no_grad():
        features = net.a(x)
    return net.b(features)


def without_gradients(net, x):
    h = net.a(x)
    return h + paddle.ones_like(h) + h.floor() + F.one_hot(h.argmax(1), 4)


def stateful(net, x):
    if net.training:
        paddle.assign(x.mean(0), net.state)
    return net.a(x) - net.state


def functional_norm(net, x):
    return F.batch_norm(net.a(x), net.state, net.part._variance, net.part.weight, net.part.bias)


def constant_norm(net, x):
    zeros, ones = paddle.zeros([4]), paddle.ones([4])
    return F.batch_norm(net.a(x), zeros, ones, None, None, training=net.training)


def saturated(net, x):
    return F.binary_cross_entropy(F.sigmoid(net.a(x) + 200), x * 0, reduction="none") / 100


FOLLOWED = {
    "no_grad": lambda: Net(backbone),
    "operators without gradients": lambda: Net(without_gradients),
    "dropout that is off": lambda: Net(lambda net, x: F.dropout(net.a(x), training=False)),
    "dropout of all": lambda: Net(lambda net, x: through(net, x) + net.b(x), nn.Dropout(1.0)),
    "downscaling": lambda: Net(through, resting(nn.Dropout(mode="downscale_in_infer"))),
    "resting attention": lambda: Net(
        lambda net, x: net.part(net.a(x)[None])[0], resting(nn.MultiHeadAttention(4, 2, 0.5))
    ),
    "resting LSTM": lambda: Net(
        lambda net, x: net.part(net.a(x)[None])[0][0], resting(nn.LSTM(4, 4, 2, dropout=0.5))
    ),
    "stored statistics": lambda: Net(functional_norm, nn.BatchNorm1D(4)),
    "batch statistics": lambda: Net(through, nn.BatchNorm1D(4, use_global_stats=False)),
    "constant statistics": lambda: Net(constant_norm),
    "one norm twice": lambda: Net(
        lambda net, x: through(net, x) + net.part(net.b(x)), nn.BatchNorm1D(4)
    ),
    "resting norm": lambda: Net(through, resting(nn.BatchNorm(4))),
    "global statistics": lambda: Net(through, nn.BatchNorm1D(4, use_global_stats=True)),
    "norm of zeros": lambda: Net(lambda net, x: F.normalize(F.relu(net.a(x) - 9)) + net.a(x)),
    "saturated probability": lambda: Net(saturated),
    "maximum of itself": lambda: Net(lambda net, x: paddle.maximum(net.a(x), net.a(x))),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_it_trains_as_in_paddle(name):
    layer, labels = FOLLOWED[name](), normal(6, 4, seed=1)
    ours, theirs = trainer(layer), paddle.optimizer.SGD(0.1, layer.parameters())
    for _ in range(3):
        loss = F.mse_loss(layer(tensor(X)), tensor(labels))
        assert ours.step(X, labels) == pytest.approx(float(loss), rel=1e-5)
        if name == "resting LSTM":  # Paddle has no gradient for it
            return
        loss.backward()
        theirs.step()
        theirs.clear_grad()
    pairs = [(w.ravel(), layer.state_dict()[k].numpy().ravel()) for k, w in ours.weights.items()]
    assert_close(*np.concatenate(pairs, axis=1))
    loss = F.mse_loss(resting(layer)(tensor(X)), tensor(labels))
    assert ours.evaluate(X, labels) == pytest.approx(float(loss), rel=1e-5)


def with_attributes(**settings):
    return nn.Sequential(nn.Linear(4, 4, paddle.ParamAttr(**settings)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Net(stateful), "buffer 'state'"),
        (lambda: Net(through, nn.RReLU()), "random"),
        (lambda: Net(through, nn.utils.weight_norm(nn.Linear(4, 4))), "weight_norm"),
        (lambda: Net(lambda net, x: x % net.a(x)), "divisor"),
        (lambda: with_attributes(regularizer=paddle.regularizer.L1Decay(0.1)), "own regularizer"),
        (lambda: with_attributes(need_clip=False), "own need_clip"),
    ],
)
def test_what_would_train_differently_is_refused(make, cause):
    with pytest.raises(ipu_bridge.Error, match=cause):
        trainer(make(), optimizer=SGD(max_grad_norm=1))


def test_freezing_is_a_way_out():
    layer = with_attributes(regularizer=paddle.regularizer.L1Decay(0.1))
    assert set(trainer(layer, frozen="0.weight").weights) == {"0.bias"}


@pytest.mark.parametrize("trains", [True, False])
def test_a_norm_with_frozen_statistics_keeps_its_mode(trains):
    layer = Net(through, nn.BatchNorm1D(4))
    (layer.train if trains else layer.eval)()
    learner = trainer(layer, frozen="part.*")
    assert learner.weights.keys() == {"a.weight", "a.bias"}
    expected = F.mse_loss(layer(tensor(X)), tensor(X))
    assert learner.step(X, X) == pytest.approx(float(expected), rel=1e-5)


def test_gradients_being_off_around_the_export_freezes_nothing(tmp_path):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    with paddle.no_grad():
        paddle.jit.save(layer, str(tmp_path / "m"), [paddle.static.InputSpec([6, 4])])
        assert len(trainer(layer).weights) == 4
        assert len(trainer(Net(backbone)).weights) == 2
    assert len(trainer(tmp_path / "m").weights) == 4


def test_modes_are_those_of_when_the_trainer_was_made():
    layer = Net(through, resting(nn.Dropout(0.5)))
    learner = trainer(layer)
    layer.eval()
    assert learner.evaluate(X[:3], X[:3]) == pytest.approx(learner.step(X[:3], X[:3]))


@pytest.mark.parametrize(("layout", "field"), [("NCHW", (2, 3)), ("NHWC", (1, 2))])
def test_dropout_of_whole_channels(layout, field):
    layer = Net(lambda net, x: net.part(x * net.w), nn.Dropout2D(0.25, layout))
    x = np.ones((8, 8, 8, 8), np.float32)
    layer.w = paddle.create_parameter(x.shape, "float32", None, None, True)
    learner = trainer(layer, x, loss="output", optimizer=SGD(x.size * 0.75))
    learner.step(x)
    kept = np.round(-learner.weights["w"], 4)
    assert set(kept.mean(field).ravel()) == {0, 1}
    assert kept.mean() == pytest.approx(0.75, abs=0.15)
    assert learner.evaluate(x) == pytest.approx(learner.weights["w"].mean())


def test_weights_without_a_gradient_are_named(caplog):
    trainer(Net(lambda net, x: net.a(x).round() + net.part(x), nn.Linear(4, 4)))
    assert all(name in caplog.text for name in ("no gradient", "a.weight", "b.bias"))
    assert "part." not in caplog.text


def test_bad_arguments_are_named():
    for wrong in (3, nn.Sequential()):
        with pytest.raises(ipu_bridge.OptionError, match=r"[Ll]ayer"):
            trainer(Net(backbone)).write_back(wrong)
    with pytest.raises(ipu_bridge.OptionError, match="schedulers"):
        SGD(paddle.optimizer.lr.StepDecay(0.1, 2))
