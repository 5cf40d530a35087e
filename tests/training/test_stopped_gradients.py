"""A gradient stops where Paddle stops it, and nowhere else."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import SGD, Adam
from tests.support import assert_close, normal
from tests.training.test_layer_semantics import F, Net, X, backbone, paddle, tensor, trainer

LABELS = normal(6, 4, seed=1)


def flag_set(net, h):
    gate = h.tanh()
    gate.stop_gradient = True
    return h * gate


def flag_set_after_a_use(net, h):
    gate = h.tanh()
    early = gate * h
    gate.stop_gradient = True
    return early + gate * net.b(h)


def flag_set_and_cleared(net, h):
    gate = h.tanh()
    gate.stop_gradient = True
    early = gate * h
    gate.stop_gradient = False
    return early + gate


def flag_on_one_part(net, h):
    left, right = paddle.split(h, 2, axis=1)
    left.stop_gradient = True
    return paddle.concat([left * right, left + right], axis=1)


def no_grad(net, h):
    with paddle.no_grad():
        gate = h.tanh()
    return h * gate + net.b(gate)


def no_grad_then_leaf(net, h):
    with paddle.no_grad():
        gate = h.tanh()
    gate.stop_gradient = False
    return h * gate


def detached_then_leaf(net, h):
    gate = h.detach()
    gate.stop_gradient = False
    return h * gate


def written_to_a_detached_tensor(net, h):
    total = h.tanh().detach()
    total[:3] = net.b(h)[3:]
    return total * h


def written_to_zeros(net, h):
    result = paddle.zeros_like(h)
    result[:3] = h[3:]
    return result + net.b(h)


def in_a_branch(net, h):
    if h.abs().sum() > 0:  # noqa: SIM108 (Paddle exports the statement as a branch)
        result = h * h.detach()
    else:
        result = h * 2
    return result


def chances(net, h):
    return F.softmax(net.b(h))


def each(loss, h):
    return loss.reshape([6, -1]) + h


# Each takes the net and its first layer's result. A saved file keeps these stops too.
SAVED = {
    "square": lambda net, h: h * h.detach(),
    "residual": lambda net, h: h + net.b(h.detach()),
    "weight": lambda net, h: h @ net.a.weight.detach(),
    "straight through": lambda net, h: h + (h.round() - h).detach(),
    "in a list": lambda net, h: paddle.stack([h, h.detach()]).prod(0),
    "lerp": lambda net, h: paddle.lerp(h, h * h, net.b(h)),
    "kl_div": lambda net, h: F.kl_div(F.log_softmax(h), chances(net, h), "none"),
    "soft labels": lambda net, h: each(
        F.cross_entropy(h, chances(net, h), soft_label=True, reduction="none"), h
    ),
    **{
        function.__name__: function
        for function in (flag_set, flag_on_one_part, no_grad, detached_then_leaf)
    },
}
LIVE = {
    "bce": lambda net, h: F.binary_cross_entropy(F.sigmoid(h), chances(net, h), reduction="none"),
    "logits": lambda net, h: F.binary_cross_entropy_with_logits(
        h, chances(net, h), reduction="none"
    ),
    "log_loss": lambda net, h: each(F.log_loss(F.sigmoid(h[:, :1]), chances(net, h)[:, :1]), h),
    "class weights": lambda net, h: each(
        F.nll_loss(h, paddle.arange(6) % 4, chances(net, h)[0], reduction="none"), h
    ),
    "prior": lambda net, h: F.label_smooth(h, chances(net, h)[:1]),
    "bounds": lambda net, h: paddle.clip(h, min=h.mean()),
    "scale": lambda net, h: paddle.scale(h, h.mean().reshape([1])),
    **{
        function.__name__: function
        for function in (
            *(flag_set_after_a_use, flag_set_and_cleared, no_grad_then_leaf),
            *(written_to_a_detached_tensor, written_to_zeros, in_a_branch),
        )
    },
}


class AfterLinear(Net):
    def forward(self, x):
        return self.function(self, self.a(x))


def assert_paddles_gradients(learner, layer):
    loss = F.mse_loss(layer(tensor(X)), tensor(LABELS))
    loss.backward()
    assert learner.step(X, LABELS) == pytest.approx(float(loss), rel=1e-5)
    weights = learner.weights
    for key, weight in layer.named_parameters():
        before = weight.numpy()
        expected = np.zeros_like(before) if weight.grad is None else weight.grad.numpy()
        after = weights.get(key, weights.get(weight.name, before))
        np.testing.assert_allclose(before - after, expected, atol=1e-5, rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("name", [*SAVED, *LIVE])
def test_a_live_layer(name):
    layer = AfterLinear((SAVED | LIVE)[name])
    assert_paddles_gradients(trainer(layer, optimizer=SGD(1.0)), layer)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file(name, tmp_path):
    spec = paddle.static.InputSpec(X.shape)
    layer = AfterLinear(SAVED[name])
    paddle.jit.save(layer, str(tmp_path / "m"), [spec])
    assert_paddles_gradients(trainer(tmp_path / "m", optimizer=SGD(1.0)), layer)


def test_soft_labels_that_do_not_sum_to_one_get_the_true_gradient():
    labels = abs(LABELS)

    def loss(net, x):
        return F.cross_entropy(net.a(x), tensor(labels), soft_label=True)

    layer = Net(loss)
    learner = trainer(layer, loss="output", optimizer=SGD(1.0))
    learner.step(X)
    (-(F.log_softmax(layer.a(tensor(X))) * tensor(labels)).sum(1).mean()).backward()
    assert_close(layer.a.weight.numpy() - learner.weights["a.weight"], layer.a.weight.grad.numpy())


def written_through_detach(net, h):
    h = h + 1
    view = paddle.assign(h.detach() * 2, h.detach())
    return view + net.b(h)


def written_under_no_grad(net, h):
    h = h + 1
    with paddle.no_grad():
        h[:3] = 0.0
    return net.b(h)


def test_a_file_that_writes_through_detach_is_refused(tmp_path):
    spec = paddle.static.InputSpec(X.shape)
    paddle.jit.save(AfterLinear(written_through_detach), str(tmp_path / "m"), [spec])
    with pytest.raises(ipu_bridge.CompileError, match="changed in place"):
        trainer(tmp_path / "m")


def test_a_write_under_no_grad_is_refused_until_frozen():
    layer = AfterLinear(written_under_no_grad)
    with pytest.raises(ipu_bridge.CompileError, match="changed in place"):
        trainer(layer)
    learner = trainer(layer, frozen="a.*", optimizer=SGD(1.0))
    layer.a.weight.stop_gradient = layer.a.bias.stop_gradient = True
    assert_paddles_gradients(learner, layer)


def test_a_checkpoint_may_hold_or_lack_the_weights_behind_a_stop(tmp_path):
    unstopped = trainer(Net(lambda net, x: net.b(net.a(x))), optimizer=Adam(0.1))
    unstopped.step(X, LABELS)
    stopped = trainer(Net(backbone), optimizer=Adam(0.1))
    assert stopped.weights.keys() == {"b.weight", "b.bias"}
    for earlier in (stopped, unstopped):
        earlier.save_checkpoint(tmp_path / "state")
        resumed = trainer(Net(backbone), optimizer=Adam(0.1))
        resumed.load_checkpoint(tmp_path / "state")
        assert resumed.evaluate(X, LABELS) == earlier.evaluate(X, LABELS)
        resumed.step(X, LABELS)
        for name, weight in earlier.weights.items():
            assert np.array_equal(resumed.weights[name], weight) == name.startswith("a.")
