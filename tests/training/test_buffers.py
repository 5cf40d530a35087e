"""Buffers that a torch module's forward updates, schedulers, and their checkpoints."""

import copy
from pathlib import Path

import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_close, normal

torch = pytest.importorskip("torch")

BATCHES = [(normal(6, 4, seed=seed), normal(6, 3, seed=seed + 9)) for seed in range(5)]
SAVED_AT = 2  # the steps in version_2.npz


class Centred(torch.nn.Module):
    """It takes a running mean from its result. `steps` is also a name that a trainer uses."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(normal(4, 3)))
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("steps", torch.tensor(1))

    def forward(self, x):
        y = x @ self.weight
        if self.training:
            self.steps += 1
            self.centre += (y.detach().mean(0) - self.centre) / self.steps
        return y - self.centre


def optimizer_and_scheduler(module):
    optimizer = torch.optim.RMSprop(module.parameters(), 0.01, momentum=0.5, centered=True)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def trainer_of(module, **options):
    optimizer, scheduler = optimizer_and_scheduler(module)
    return ipu_bridge.Trainer(
        module,
        example_inputs=BATCHES[0][0][: 6 // options.get("gradient_accumulation", 1)],
        loss="mse",
        optimizer=optimizer,
        scheduler=scheduler,
        **options,
    )


def eager_losses(module, parts=1):
    optimizer, scheduler = optimizer_and_scheduler(module)
    losses = []
    for batch in BATCHES:
        optimizer.zero_grad()
        losses.append(0)
        for x, target in zip(*(torch.tensor(x).chunk(parts) for x in batch), strict=True):
            loss = torch.nn.functional.mse_loss(module(x), target) / parts
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        scheduler.step()
    return losses


@pytest.mark.parametrize("parts", [1, 2])
def test_buffers_and_a_scheduler_follow_torch(parts):
    module = Centred()
    reference, trainer = copy.deepcopy(module), trainer_of(module, gradient_accumulation=parts)
    assert_close(trainer.fit(BATCHES, progress=False), eager_losses(reference, parts), 1e-5)
    x, target = map(torch.tensor, BATCHES[0])
    expected = reference.eval()(x).detach()
    assert_close(trainer.evaluate(x, target), ((expected - target) ** 2).mean().item(), 1e-5)
    assert_close(ipu_bridge.compile(trainer, example_inputs=x)(x).numpy(), expected.numpy(), 1e-5)
    trainer.write_back()
    for name, tensor in reference.state_dict().items():
        assert_close(module.state_dict()[name].numpy(), tensor.numpy(), 1e-5)


def test_a_checkpoint_of_format_version_2_resumes(tmp_path):
    trainer = trainer_of(Centred())
    trainer.load_checkpoint(Path(__file__).with_name("version_2.npz"))
    trainer.save_checkpoint(tmp_path / "again.npz")
    trainer.load_checkpoint(tmp_path / "again.npz")
    losses = trainer.fit(BATCHES[SAVED_AT:], progress=False)
    assert_close(losses, eager_losses(Centred())[SAVED_AT:], 1e-5)

    arrays = dict(np.load(tmp_path / "again.npz"))
    del arrays["buffer/centre"]
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ipu_bridge.FileError, match="its buffers are"):
        trainer.load_checkpoint(tmp_path / "other.npz")
