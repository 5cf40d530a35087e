"""`poptorch.trainingModel`, against eager torch."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from ipu_bridge.compat import poptorch
from tests.popart_double.backend import Device


class Net(nn.Module):
    def __init__(self, normalizes=False):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4, bias=not normalizes), nn.Linear(4, 2)
        self.norm = nn.BatchNorm1d(4) if normalizes else nn.Identity()

    def forward(self, x, labels=None):
        logits = self.last(self.norm(self.first(x)).tanh())
        return logits if labels is None else (logits, functional.cross_entropy(logits, labels))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def batch(rows=4):
    return torch.randn(rows, 3), torch.randint(2, (rows,))


def eager_step(model, optimizer, x, labels, parts=1, factor=1.0):
    optimizer.zero_grad()
    results = [model(*part) for part in zip(x.chunk(parts), labels.chunk(parts), strict=True)]
    (sum(loss for _, loss in results) * factor).backward()
    optimizer.step()
    return results


@pytest.mark.parametrize(("reduction", "factor"), [("Mean", 1 / 4), ("Sum", 1)])
def test_iterations_accumulation_and_replicas_follow_torch(reduction, factor):
    model = Net()
    reference, (x, labels) = copy.deepcopy(model), batch(24)
    options = poptorch.Options().deviceIterations(3).replicationFactor(2)
    options.Training.gradientAccumulation(2)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType[reduction])
    options.anchorTensor("losses", "loss", poptorch.OutputMode.All)
    options.anchorTensor("gradient", "Gradient___last.bias")
    options.anchorTensor("bias", "UpdatedVar___last.bias")
    wrapped = poptorch.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1, 0.9))

    logits, loss = wrapped(x, labels)

    optimizer, results = torch.optim.SGD(reference.parameters(), 0.1, 0.9), []
    for part in zip(x.chunk(3), labels.chunk(3), strict=True):
        results += eager_step(reference, optimizer, *part, 4, factor)
    losses = torch.stack([own for _, own in results])
    assert_close(logits, torch.cat([own for own, _ in results[-2:]]))
    assert_close(loss, losses[-2:])
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(wrapped.getAnchoredTensor("losses"), losses)
    assert_close(wrapped.getAnchoredTensor("bias"), reference.last.bias.repeat(2))
    errors = logits.softmax(1) - functional.one_hot(labels[-4:], 2)
    assert_close(wrapped.getAnchoredTensor("gradient"), errors.reshape(2, 2, 2).mean(1).flatten())


def test_the_module_and_its_inference_model_see_the_trained_weights():
    model = Net(normalizes=True)
    reference, (x, labels) = copy.deepcopy(model), batch()
    optimizer, bias = torch.optim.SGD(reference.parameters(), 0.01), model.last.bias
    evaluating = poptorch.inferenceModel(model.eval())
    wrapped = poptorch.trainingModel(model.train())
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(model)

    def step():
        assert_close(wrapped(x, labels), eager_step(reference, optimizer, x, labels)[0])

    for _ in range(2):
        step()
        assert_close(evaluating(x), copy.deepcopy(reference).eval()(x))
    step()
    assert_close(torch.stack([bias]), torch.stack([reference.last.bias]))
    for duplicate in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        step()
        twin = duplicate(model)
        assert (type(twin), type(twin.last.bias)) == (Net, nn.Parameter)
        assert_close(twin.state_dict(), reference.state_dict())

    other = Net(normalizes=True).state_dict()
    wrapped.load_state_dict(other)
    reference.load_state_dict(other)
    step()
    wrapped.detachFromDevice()
    step()
    wrapped = None
    gc.collect()
    assert type(model) is Net
    assert_close(model.state_dict(), reference.state_dict())


def test_settings_count_from_set_optimizer_on_and_frozen_weights_can_be_replaced():
    model = Net()
    model.first.requires_grad_(False)
    reference, (x, labels) = copy.deepcopy(model), batch()
    given, expected = (torch.optim.AdamW(m.last.parameters(), 0.1) for m in (model, reference))
    wrapped = poptorch.trainingModel(model, optimizer=given)

    def step():
        wrapped(x, labels)
        eager_step(reference, expected, x, labels)
        assert_close(model.state_dict(), reference.state_dict())

    step()
    given.param_groups[0]["lr"] = 0.5
    step()
    wrapped.setOptimizer(given)
    expected.param_groups[0]["lr"] = 0.5
    step()
    wrapped.setOptimizer(torch.optim.AdamW(model.last.parameters(), 0.02))
    expected.param_groups[0]["lr"] = 0.02
    step()
    model.first.weight += 1
    reference.first.weight += 1
    wrapped.copyWeightsToDevice()
    step()
    with pytest.raises(poptorch.Error, match="another kind"):
        wrapped.setOptimizer(torch.optim.SGD(model.last.parameters(), 0.1))
    step()


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step")
def test_wrappers_keep_the_modes_that_they_were_switched_to():
    model, (x, labels) = Net(normalizes=True), batch()
    reference, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    wrapped = poptorch.trainingModel(model, optimizer=optimizer)
    evaluating = poptorch.inferenceModel(model)
    evaluating.eval()
    wrapped.train()

    wrapped(x, labels)
    scheduler.step()

    eager_step(reference, torch.optim.SGD(reference.parameters(), 0.1), x, labels)
    assert_close(evaluating(x), reference.eval()(x))


def test_a_model_without_a_loss_is_refused():
    with pytest.raises(poptorch.Error, match="find a loss"):
        poptorch.trainingModel(Net())(batch()[0])


def test_the_optimizers_state_resumes_training_in_another_model(tmp_path):
    model, (x, labels) = Net(), batch()
    reference = copy.deepcopy(model)
    expected = torch.optim.Adam(reference.parameters(), 0.1)
    optimizer = poptorch.optim.Adam(model.parameters(), 0.1)
    wrapped = poptorch.trainingModel(model, optimizer=optimizer)
    for _ in range(2):
        wrapped(x, labels)
        eager_step(reference, expected, x, labels)
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "saved")
    weights, state = torch.load(tmp_path / "saved", weights_only=True)
    moments = expected.state[reference.last.bias]
    assert_close(state["ipu_state"]["Accl2___last.bias"], moments["exp_avg_sq"])
    eager_step(reference, expected, x, labels)

    other = Net()
    optimizer = poptorch.optim.Adam(other.parameters(), 0.5)
    wrapped = poptorch.trainingModel(other, optimizer=optimizer)
    for _ in ("before compiling", "after it"):
        wrapped.load_state_dict(weights)
        optimizer.load_state_dict(state)
        wrapped(x, labels)
        assert_close(other.state_dict(), reference.state_dict())
    wrapped.destroy()
    assert type(other) is Net
    assert optimizer.state_dict()["ipu_state"]["Step___last.bias"] == 3


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, dtype=torch.half))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("offset", torch.tensor(1))

    def forward(self, x):
        self.calls += poptorch.ipu_print_tensor(x.float().mean(), "mean", print_gradient=False)
        y = functional.dropout(x * self.weight) + self.offset
        return y, poptorch.identity_loss(y, "sum")


def test_a_half_model_keeps_its_buffers_and_its_dropout_follows_the_seed(capsys):
    model, x = Noisy(), torch.ones(64, dtype=torch.half)
    optimizer = poptorch.optim.SGD(model.parameters(), 0.125)
    wrapped = poptorch.trainingModel(model, poptorch.Options().randomSeed(7), optimizer)
    y, _ = wrapped(x)
    assert set(y.tolist()) == {1, 3}
    assert_close(model.weight, 1 - 0.125 * (y - 1))
    assert (model.calls, wrapped.rng_state) == (1, [7, 1])
    assert "mean: 1\n" in capsys.readouterr().err

    state, masks = optimizer.state_dict(), []
    model.offset += 1
    for seed in (8, 9, 8):
        wrapped.copyWeightsToDevice()
        optimizer.load_state_dict(state)
        wrapped.rng_state = [seed, 1]
        masks.append(wrapped(x)[0] == 2)
    assert masks[0].equal(masks[2])
    assert not masks[0].equal(masks[1])
    assert model.calls == 2


@pytest.mark.own_device
def test_training_and_inference_take_turns_on_one_ipu(machine):
    machine.devices.append(Device(1))
    model, (x, labels) = Net(), batch()
    reference = copy.deepcopy(model)
    expected = torch.optim.Adam(reference.parameters(), 0.1)
    training = poptorch.trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters(), 0.1))
    inference = poptorch.inferenceModel(model)
    training.compile(x, labels)
    assert machine.devices[0].attached
    for _ in range(3):
        results = eager_step(reference, expected, x, labels)[0]
        assert_close(training(x, labels), results, rtol=1e-4, atol=1e-5)
        training.detachFromDevice()
        assert_close(inference(x), reference(x), rtol=1e-4, atol=1e-5)
        inference.detachFromDevice()
        assert not machine.devices[0].attached
    assert sum(bool(session.loss) for session in machine.sessions) == 1  # compiled once
