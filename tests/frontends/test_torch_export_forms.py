"""Calls that torch's exporter cannot take as they are, against eager torch."""

import copy

import pytest
import torch
from torch.nn import functional

import ipu_bridge

TARGETS = torch.tensor([[1, 1, 2], [2, 1, 0], [1, 1, 1], [0, 0, 0]])


def ctc(x):
    """The third row has too few frames for its labels."""
    scores = x.transpose(0, 1).log_softmax(2)
    return functional.ctc_loss(scores, TARGETS, [5, 3, 4, 2], [3, 2, 3, 0], zero_infinity=True)


def assigned(x):
    y = x.clone()
    y[x[..., 0] > 0] = x[0, 0] * 2
    y[x < -0.5] = 3
    return y.index_fill_(1, torch.tensor([0, 2]), torch.tensor(-1))


def several(x):
    return (
        functional.rrelu(x),
        x.cumprod(1),
        *(torch.cdist(x, x[:, :2], p) for p in (0, 1, 2, 3, torch.inf)),
        torch.cross(x.mT[:, :, :3], x.mT[:, :, 2:]),
        *(x.round() + 0 * x).sort(stable=True, dim=1, descending=True),
        x.amax(),
        x[0].detach().clone().scatter_(0, TARGETS, 1.5, reduce="add") + x[0],
        functional.adaptive_avg_pool3d(x[None], (3, 2, None)),
        x.index_reduce(-2, torch.tensor([1, 1]), 2 * x[:, 3:], "amax"),
        torch.bucketize(x[0, 0, 0], torch.tensor([-2.0, -1.0, 1.0])),
        torch.mul(2.5, x) + torch.sub(1, x, alpha=2) + torch.div(3, x.exp()),
        assigned(x),
        ctc(x),
    )


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(4, 5, 3))

    def forward(self, x):
        results = several(x + self.shift)
        return sum(result.float().sin().sum() for result in results), *results


X = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))


def test_results_are_torchs():
    results = ipu_bridge.compile(Net(), example_inputs=[X]).run({"x": X})
    for got, expected in zip(results.values(), Net()(X), strict=True):
        torch.testing.assert_close(torch.as_tensor(got), expected, rtol=1e-4, atol=1e-5)


def test_gradients_are_torchs():
    net = Net()
    reference = copy.deepcopy(net)
    reference(X)[0].backward()
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    trainer = ipu_bridge.Trainer(net, loss="output", optimizer=optimizer, example_inputs=[X])
    trainer.step({"x": X})
    moved = torch.as_tensor(trainer.weights["shift"])
    torch.testing.assert_close(moved, -reference.shift.grad, rtol=1e-4, atol=1e-4)


class Draws(torch.nn.Module):
    def forward(self, x):
        torch.manual_seed(0)
        return (
            torch.rand_like(x) + 1.5,
            x.clone().uniform_(1.5, 2.5),
            x.clone().normal_(2, 12**-0.5),
            torch.distributions.Normal(x * 0 + 2, 12**-0.5).sample(),
        )


@pytest.mark.uses_host
def test_halves_are_drawn_from_their_distributions():
    x = torch.ones(20_000).half()
    Draws()(x)  # leaves the generator as every run of it will
    for drawn in ipu_bridge.compile(Draws(), example_inputs=[x]).run({"x": x}).values():
        assert drawn.dtype == "float16"
        assert drawn.mean(dtype=float) == pytest.approx(2, abs=0.02)
        assert drawn.std(dtype=float) == pytest.approx(12**-0.5, abs=0.02)


class BiasedAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.linspace(-2, 2, 50).reshape(1, 2, 5, 5).sin())
        self.layer = torch.nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        heads = x.view(3, 5, 2, 2).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, self.bias * 2)
        y = mixed.transpose(1, 2).contiguous().view(3, 5, 4)
        return y + self.layer(x, x, x, attn_mask=self.bias[0, 0] * 2, need_weights=False)[0]


def test_attention_takes_a_learnt_bias():
    torch.manual_seed(0)
    net, x = BiasedAttention().eval(), X.reshape(3, 5, 4)
    (got,) = ipu_bridge.compile(net, example_inputs=[x]).run({"x": x}).values()
    torch.testing.assert_close(torch.as_tensor(got), net(x), rtol=1e-4, atol=1e-5)
