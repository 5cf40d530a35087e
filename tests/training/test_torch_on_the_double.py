"""Through the driver, a module's groups, changing settings and buffers follow eager torch."""

import copy

import pytest
import torch
from torch import nn, optim

import ipu_bridge
from tests.popart_double.backend import Device
from tests.training.torch_nets import eager_step


@pytest.fixture(autouse=True)
def pod(machine):
    torch.manual_seed(0)
    machine.devices += [Device(1), Device(2)]


def assert_same(trainer, module, reference):
    trainer.write_back()
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


# The class, the settings of the first group and of the others, and the changes to the first.
GROUPED = {
    "sgd": (optim.SGD, {"momentum": 0.9, "dampening": 0.2}, {}, {"momentum": 0.5}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5}, {}),
    "adam": (optim.Adam, {"betas": (0.5, 0.9)}, {"eps": 0.01}, {"betas": (0.7, 0.8), "eps": 0.1}),
    "adamw": (optim.AdamW, {"eps": 0.01}, {"weight_decay": 0.3}, {"eps": 0.1}),
    "rmsprop": (optim.RMSprop, {"momentum": 0.9}, {"eps": 0.01}, {"alpha": 0.5, "momentum": 0.3}),
}


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation": 2, "replicas": 2}])
@pytest.mark.parametrize("name", GROUPED)
def test_groups_and_their_changes_need_one_compile_and_no_host(name, options, machine):
    kind, own, shared, changes = GROUPED[name]
    module = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    reference, x, labels = copy.deepcopy(module), torch.randn(8, 4), torch.randint(3, (8,))

    def optimizer_for(net):
        others = [net[0].bias, *net[2].parameters()]
        return kind([{"params": net[0].weight, **own}, {"params": others}], 0.02, **shared)

    ours, theirs = optimizer_for(module), optimizer_for(reference)
    trainer = ipu_bridge.Trainer(
        module, loss="cross_entropy", optimizer=ours, example_inputs=x, device="ipu", **options
    )
    for step in range(5):
        for optimizer in (ours, theirs) if step == 2 else ():
            optimizer.param_groups[0].update(changes, lr=0.05, weight_decay=0.2)
        expected = eager_step(reference, theirs, x, labels)
        assert trainer.step(x, labels) == pytest.approx(expected, abs=1e-5)
    (session,) = machine.sessions
    assert "weights_to_host" not in session.calls
    assert_same(trainer, module, reference)


class Buffered(nn.Module):
    """Its buffers steer the loss, count, start infinite, and copy a weight."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 3)
        self.register_buffer("centre", torch.ones(4))
        self.register_buffer("calls", torch.tensor(1))
        self.register_buffer("large", torch.tensor([2**31 - 99, -(2**31), -70_001, -3]).int())
        self.register_buffer("is_odd", torch.tensor(False))
        self.register_buffer("lowest", torch.full((4,), torch.inf))
        self.register_buffer("previous", torch.zeros(4, 3))

    def forward(self, x):
        hidden = torch.tanh(self.first(x)) * self.centre.clone() / self.calls.float()
        if self.training:
            with torch.no_grad():
                self.centre.lerp_(hidden.mean(0), 0.25)
                self.calls += 1
                self.large += 1
                self.is_odd.logical_not_()
                self.lowest.copy_(torch.where(x[0] > 0, x[0], self.lowest))
                self.previous.copy_(self.second.weight.T)
        return self.second(hidden)


PLACEMENTS = {
    "whole": {},
    "several updates": {"batches_per_step": 2},
    "accumulated": {"gradient_accumulation": 2, "recompute": True},
    "sharded": {"gradient_accumulation": 4, "num_ipus": 2},
}


@pytest.mark.parametrize("max_norm", [None, 1e9])  # with one, the host updates
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_buffers_are_updated_after_each_micro_batch_and_never_trained(placement, max_norm):
    options, module = PLACEMENTS[placement], Buffered()
    reference, x, labels = copy.deepcopy(module), torch.randn(8, 4), torch.randint(3, (8,))
    x[:, 0] = -1
    updates, parts = options.get("batches_per_step", 1), options.get("gradient_accumulation", 1)
    ours = ipu_bridge.SGD(0.1, 0.9, max_grad_norm=max_norm)
    trainer = ipu_bridge.Trainer(
        module, loss="cross_entropy", optimizer=ours, example_inputs=x, device="ipu", **options
    )
    theirs = optim.SGD(reference.parameters(), 0.1, 0.9)
    for _ in range(2):
        trainer.step(x, labels)
        for rows in torch.arange(8).reshape(updates, parts, -1):
            theirs.zero_grad()
            for part in rows:
                loss = nn.functional.cross_entropy(reference.train()(x[part]), labels[part])
                (loss / parts).backward()
            theirs.step()
        expected = nn.functional.cross_entropy(reference.eval()(x), labels).item()
        assert trainer.evaluate(x, labels) == pytest.approx(expected, abs=1e-5)
    assert_same(trainer, module, reference)
    assert module.large.tolist() == reference.large.tolist()
