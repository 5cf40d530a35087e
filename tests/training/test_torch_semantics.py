"""A torch module trains as it does in eager torch, or is refused by name."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ipu_bridge
from ipu_bridge.frontends.torch import exported_graph
from tests.training.torch_nets import check_training


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """`compute(net, x)` gives tensors, whose distances from fixed targets are the loss."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        results = self.compute(self, x)
        results = results if isinstance(results, list) else [results]
        return sum((y.flatten() - torch.arange(y.numel()).sin()).square().mean() for y in results)


def side_by_side(*layers):
    """Each layer follows a weight, so that the gradient through it counts."""
    return Net(
        lambda net, x: [first(layer(x * net.scale)) for layer in net.layers],
        layers=nn.ModuleList(layers),
        scale=nn.Parameter(torch.linspace(0.5, 1.5, 4)),
    )


def first(result):
    return result[0] if isinstance(result, tuple) else result


def trainer_of(module, inputs, rate=0.1, **options):
    optimizer = ipu_bridge.SGD(rate)
    return ipu_bridge.Trainer(
        module, loss="output", optimizer=optimizer, example_inputs=inputs, **options
    )


def test_no_weight_is_folded_merged_or_dropped():
    net = Net(
        lambda net, x: net.b(net.a(x) * net.mul + net.zero).tanh() + net.frozen(x),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
        frozen=nn.Linear(4, 4).requires_grad_(False),
        unused=nn.Linear(4, 4),
        mul=nn.Parameter(torch.tensor(1.0)),
        zero=nn.Parameter(torch.zeros(1)),
    )
    nn.init.zeros_(net.a.bias)
    net.b.load_state_dict(net.a.state_dict())
    held = list(net.parameters())
    trainer = check_training(net, torch.randn(3, 4))
    assert trainer.weights.keys() == {"a.weight", "a.bias", "b.weight", "b.bias", "mul", "zero"}
    assert all(old is new for old, new in zip(held, net.parameters(), strict=True))


def test_large_weights_go_through_a_file(monkeypatch):
    monkeypatch.setattr(exported_graph, "_LARGEST_IN_MEMORY", 0)
    check_training(side_by_side(nn.Linear(4, 300)), torch.randn(3, 4))


def test_tied_weights_and_shared_layers_train_as_one():
    shared = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
    net = Net(
        lambda net, x: net.head(net.again(net.once(net.table(x)).tanh())),
        table=nn.Embedding(6, 4, padding_idx=-1),
        once=shared,
        again=shared,
        head=nn.Linear(4, 6),
    )
    net.head.weight = net.table.weight
    trainer = check_training(net, torch.tensor([0, 5, 2, 5, 3, 1]))
    assert "head.weight" not in trainer.weights


def test_norms_keep_their_modes_and_statistics():
    resting = nn.BatchNorm1d(3).eval()
    resting.running_mean += 0.5
    net = side_by_side(
        nn.BatchNorm1d(3, momentum=0.3, eps=0.1),
        nn.BatchNorm1d(3, affine=False),
        nn.BatchNorm1d(3, track_running_stats=False),
        resting,
        nn.InstanceNorm1d(3, affine=True),
        nn.GroupNorm(1, 3),
        nn.LayerNorm(4, bias=False),
        nn.RMSNorm(4),
        nn.Dropout().eval(),
    )
    x = torch.randn(2, 3, 4) + 1
    trainer = check_training(net, x)
    assert [part.training for part in net.layers[2:4]] == [True, False]
    assert trainer.evaluate(x) == pytest.approx(net.eval()(x).item(), rel=1e-4)


def test_statistics_that_popart_cannot_update_are_state():
    net = side_by_side(
        nn.BatchNorm1d(3, momentum=None),
        nn.InstanceNorm1d(3, track_running_stats=True),
        Net(lambda net, x: net.norm(x) + net.norm.running_var[:, None], norm=nn.BatchNorm1d(3)),
    )
    x = torch.randn(2, 3, 4) + 1
    trainer = check_training(net, x)
    assert trainer.evaluate(x) == pytest.approx(net.eval()(x).item(), rel=1e-4)


def test_buffers_that_forward_updates():
    def compute(net, x):
        y = net.a(x)
        net.calls += 2
        net.warmth += 1
        with torch.no_grad():
            net.average.mul_(0.5).add_(y.mean(0))
        net.latest = y.detach().sum()
        return (y - net.average) / net.warmth

    buffers = {"calls": torch.tensor(3), "warmth": torch.tensor(0), "latest": torch.tensor(0.0)}
    check_training(
        Net(compute, a=nn.Linear(4, 4), average=torch.ones(4), **buffers), torch.randn(3, 4)
    )


def test_recurrent_layers_train_in_torchs_layout():
    net = side_by_side(
        nn.LSTM(4, 3, num_layers=2, bidirectional=True, dropout=0.5).eval(),
        nn.GRU(4, 3, batch_first=True),
        nn.GRU(4, 3, bias=False, bidirectional=True),
        nn.RNN(4, 3, num_layers=2, nonlinearity="relu", bidirectional=True, batch_first=True),
    )
    check_training(net, torch.randn(3, 2, 4))


def test_stopped_gradients():
    def compute(net, x):
        y = net.a(x)
        with torch.no_grad():
            target = net.b(y) + net.a.bias[0]
        straight_through = y + (y.round() - y).detach()
        return [
            y * y.detach(),
            y * y.data,
            y * target,
            straight_through,
            net.a.weight.detach() * y[0],
        ]

    check_training(Net(compute, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(3, 4))


def test_equal_extremes_get_torchs_gradient():
    def compute(net, x):
        y = net.a(x).repeat(1, 2, 2)
        return [
            *(y.amax(-1), y.amin((0, 1), keepdim=True), y.max(), torch.min(y), y.max(y.flip(1))),
            *(y.max(1).values, torch.min(y, dim=2, keepdim=True)[0]),
            *(functional.adaptive_max_pool1d(y, size) for size in (1, 2)),
            *(functional.adaptive_max_pool2d(y, size) for size in (1, (1, 2))),
            functional.max_pool1d(y, 8),
            functional.max_pool2d(y[None], (6, 8)),
            functional.max_pool2d(y[None], (2, 8)),
            functional.max_pool2d(y[None, :, ::3].repeat_interleave(2, 3), 2),
        ]

    check_training(Net(compute, a=nn.Linear(4, 4)), torch.randn(2, 3, 4), steps=1)


def test_parametrized_and_checkpointed_layers():
    def make():
        torch.manual_seed(0)
        with pytest.warns(FutureWarning):
            hooked = nn.utils.weight_norm(nn.Linear(4, 4))
        return side_by_side(
            hooked,
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
            Net(lambda net, x: checkpoint(net.a, x, use_reentrant=False), a=nn.Linear(4, 4)),
        )

    check_training(make(), torch.randn(3, 4), reference=make())


def test_losses_inside_forward():
    class Losses(nn.Linear):
        def forward(self, x, classes, ones):
            y, weight = super().forward(x), torch.tensor([1.0, 2.0, 0.5])
            return (
                functional.cross_entropy(y, classes, weight, ignore_index=1, label_smoothing=0.1)
                + functional.cross_entropy(y, ones.cumsum(1) / 6, weight, label_smoothing=0.2)
                + functional.cross_entropy(y, classes)
                + functional.nll_loss(y.log_softmax(1), classes, reduction="sum")
                + functional.binary_cross_entropy(y.sigmoid(), ones)
                + functional.binary_cross_entropy_with_logits(y, ones)
                + functional.mse_loss(y, ones)
                + functional.l1_loss(y, ones)
                + functional.smooth_l1_loss(y, ones)
            ), y

    check_training(Losses(4, 3), (torch.randn(4, 4), torch.tensor([0, 1, 2, 2]), torch.ones(4, 3)))


class Attention(nn.Module):
    def forward(self, x):
        """Each row attends to itself alone, so that a dropped weight shows."""
        return functional.scaled_dot_product_attention(*[x[:, :, None, :]] * 3, dropout_p=0.25)


def test_dropout_of_every_kind_has_torchs_distribution():
    layers = nn.ModuleList(
        [
            nn.Dropout(0.25),
            nn.Dropout1d(0.25),
            nn.Dropout2d(0.25),
            nn.Dropout3d(0.25),
            nn.AlphaDropout(0.25),
            nn.FeatureAlphaDropout(0.25),
            Attention(),
            nn.LSTM(2, 2, num_layers=2, dropout=0.25),
            nn.GRU(2, 2, num_layers=2, dropout=0.25),
            nn.RNN(2, 2, num_layers=2, dropout=0.25),
        ]
    )

    class Drops(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.weight = layers, nn.Parameter(torch.ones(()))
            self.attention = nn.MultiheadAttention(2, 1, dropout=0.25)

        def forward(self, x):
            x = x * self.weight
            results = [first(layer(x)).view(x.shape) for layer in self.layers]
            results.append(self.attention(x, x, x)[0])
            return sum(y.mean() for y in results), *results

    def summary(y):
        return [y.mean(), *(y.std(axis).mean() for axis in range(3))]

    module, x = Drops(), torch.ones(4, 4000, 2)
    layers[3].register_forward_pre_hook(lambda _, x: x[0][..., None, None])
    trainer = trainer_of(module, x, keep_outputs=True)
    trainer.step(x)
    for ours, theirs in zip(list(trainer.outputs.values())[1:], module(x)[1:], strict=True):
        ours, theirs = np.asarray(ours), theirs.detach().numpy()
        np.testing.assert_allclose(
            summary(ours), summary(theirs), rtol=0.08, atol=0.01 * np.abs(theirs).max()
        )


def test_the_export_is_compared_despite_dropout():
    def compute(net, x):
        y = functional.dropout(net.a(x))
        return y + 1 if torch.compiler.is_exporting() else y

    with pytest.raises(ipu_bridge.CompileError, match="differs from the live module"):
        trainer_of(Net(compute, a=nn.Linear(4, 4)), torch.randn(3, 4))


def test_a_module_without_inputs():
    class Bowl(nn.Module):
        def __init__(self):
            super().__init__()
            self.point = nn.Parameter(torch.ones(3))

        def forward(self):
            return self.point.square().sum(), self.point

    check_training(Bowl(), ())
    np.testing.assert_allclose(ipu_bridge.compile(Bowl())()[0], 3)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def hooked_tensor(net, x):
    y = net.a(x)
    y.register_hook(torch.neg)
    return y


def overwritten(net, x):
    y = net.a(x)
    y.data[0].mul_(2)
    return y


def clamped(net, x):
    with torch.no_grad():
        net.a.weight.clamp_(-0.1, 0.1)
    return net.a(x)


def branched(net, x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (net.a(x),))


def plain(net, x):
    return net.a(x)


@pytest.mark.parametrize(
    ("compute", "prepare", "message"),
    [
        (lambda net, x: Rounded.apply(net.a(x)), None, "Rounded is an autograd.Function"),
        (branched, None, "torch.cond"),
        (hooked_tensor, None, "register_hook"),
        (overwritten, None, "mul_ under no_grad, or through detach"),
        (clamped, None, "clamp_ under no_grad"),
        (plain, lambda a: a.register_full_backward_hook(print), "a has a backward hook"),
        (plain, lambda a: a.bias.register_hook(torch.neg), "'a.bias' has a gradient hook"),
        (lambda net, x: checkpoint(net.a, net.a(x), use_reentrant=True), None, "use_reentrant"),
        (lambda net, x: functional.embedding(x.long(), net.a.weight, max_norm=1), None, "max_norm"),
        (lambda net, x: torch.embedding(net.a.weight, x.long(), 0), None, "torch's own embedding"),
        (lambda net, x: torch.autograd.grad(net.a(x).sum(), net.a.bias)[0], None, "calls grad"),
    ],
)
def test_what_would_train_differently_is_refused(compute, prepare, message):
    net = Net(compute, a=nn.Linear(4, 4))
    before = copy.deepcopy(net.state_dict())
    if prepare:
        prepare(net.a)
    with pytest.raises(ipu_bridge.CompileError, match=message):
        trainer_of(net, torch.rand(3, 4))
    torch.testing.assert_close(net.state_dict(), before)
