import pytest
import torch
from torch.nn import functional

from ipu_bridge import Error
from ipu_bridge.compat.poptorch.tracing import identity_loss, isRunningOnIpu, tracing

X, Y = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
L1, L2 = (X - Y).abs().mean(), (X - Y).square().mean()


def scaled_afterwards(x, y):
    loss = torch.nn.MSELoss()(x, y)
    loss *= 3
    return loss


def combined(x, y):
    return identity_loss(functional.mse_loss(x, y) + 2 * functional.l1_loss(x, y), "none")


def gathered_in_a_tensor(x, y):
    both = torch.zeros(2)
    both[0] = functional.mse_loss(x, y)
    both[1].add_(functional.l1_loss(x, y))
    return identity_loss(both, "mean")


def one_is_unused(x, y):
    functional.mse_loss(x, y)
    return functional.l1_loss(x, y)


CASES = [
    (scaled_afterwards, L2),
    (combined, L2 + 2 * L1),
    (gathered_in_a_tensor, (L1 + L2) / 2),
    (one_is_unused, L1),
    (lambda x, y: functional.l1_loss(x, y, reduction="none"), 12 * L1),
    (lambda x, y: functional.huber_loss(x, y, delta=100), L2 / 2),
    (lambda x, y: (functional.huber_loss(x, y), functional.l1_loss(x, y)), L1),
]


class FinalLoss(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        with tracing() as trace:
            outputs = self.function(x, y)
        return trace.final_loss(outputs)


@pytest.mark.parametrize(("function", "expected"), CASES)
def test_the_final_loss_is_the_one_that_no_other_uses(function, expected):
    module = FinalLoss(function)
    torch.testing.assert_close(module(X, Y), expected)
    exported = torch.export.export(module, (torch.zeros(3, 4), torch.ones(3, 4)))
    torch.testing.assert_close(exported.module()(X, Y), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.sub, "find a loss"),
        (lambda x, y: functional.l1_loss(x, y) + functional.mse_loss(x, y), "independent losses"),
    ],
)
def test_training_needs_exactly_one_final_loss(function, message):
    with pytest.raises(Error, match=message):
        FinalLoss(function)(X, Y)


def test_only_a_traced_forward_runs_on_the_ipu():
    with pytest.raises(KeyError), tracing():
        assert isRunningOnIpu()
        raise KeyError
    assert not isRunningOnIpu()
