"""The further optimizers and kinds of call give the same through the driver as on the simulator."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.autodiff.optimizers import LAMB, SGD, Adam, AdamW, RMSprop
from tests.popart_double.backend import Device
from tests.training.models import MAX_NORM, batch, optimizer_of
from tests.training.test_on_the_double import SPLITS, assert_same_state, trainer

DEVICES = ("simulator", "ipu")


def rate(step):
    return 0.05 / (1 + step)


# Each optimizer, and whether the device updates the weights itself.
FURTHER = {
    "dampened": (SGD(rate, 0.8, dampening=0.3, weight_decay=0.1), True),
    "dampened plain": (SGD(rate, dampening=0.3, weight_decay=0.1, max_grad_norm=MAX_NORM), True),
    "dampened nesterov": (SGD(rate, 0.8, True, dampening=0.3), False),
    "uncorrected adam": (Adam(rate, epsilon=0.1, weight_decay=0.1, bias_correction=False), True),
    "uncorrected adamw": (AdamW(rate, epsilon=0.1, bias_correction=False), True),
    "lamb": (LAMB(rate, epsilon=0.01, weight_decay=0.1, max_grad_norm=MAX_NORM), True),
    "limited lamb": (LAMB(rate, epsilon=0.01, max_weight_norm=3, bias_correction=False), True),
    "lamb as adamw": (LAMB(rate, epsilon=0.01, max_weight_norm=0), True),
    "rmsprop": (RMSprop(rate, 0.9, 0.01, weight_decay=0.1), True),
    "rmsprop with momentum": (RMSprop(rate, 0.9, 0.01, 0.8), True),
    "centered": (RMSprop(rate, 0.9, 0.01, centered=True), True),
    "tensorflow": (RMSprop(rate, 0.9, 0.01, 0.8, True, tf_variant=True, weight_decay=0.1), True),
    "clipped rmsprop": (RMSprop(rate, 0.9, 0.01, max_grad_norm=MAX_NORM), False),
}


@pytest.fixture(autouse=True)
def pod(machine):
    machine.devices += [Device(1), Device(2), Device(4)]


def batches(first, count):
    return [np.concatenate(x) for x in zip(*map(batch, range(first, first + count)), strict=True)]


@pytest.mark.parametrize("split", ["whole", "all"])
@pytest.mark.parametrize("name", FURTHER)
def test_an_optimizers_state_moves_between_devices(name, split, tmp_path, caplog):
    optimizer, stays = FURTHER[name]
    settings = {"optimizer": optimizer, "loss_scale": 256, **SPLITS[split]}
    unbroken, path = trainer("simulator", **settings), tmp_path / "state"
    for leg, device in enumerate(("ipu", "simulator", "ipu")):
        with trainer(device, **settings) as learner:
            learner.load_checkpoint(path, missing_ok=True)
            for step in (2 * leg, 2 * leg + 1):
                expected = unbroken.step(*batch(step))
                assert learner.step(*batch(step)) == pytest.approx(expected, abs=1e-5)
        learner.save_checkpoint(path)
    assert_same_state(learner, unbroken)
    assert ("the host updates the weights" not in caplog.text) == stays


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("name", "runs"), [("adamw", 2), ("momentum", 6)])
def test_several_updates_with_their_outputs_and_gradients(name, runs, split, machine):
    settings = {"keep_outputs": True, "keep_gradients": ["v", "scale"], "loss_scale": 64}
    simulated, real = (
        trainer(device, optimizer_of(name), batches_per_step=3, **settings, **SPLITS[split])
        for device in DEVICES
    )
    for first in (0, 3):
        expected = simulated.step(*batches(first, 3))
        assert real.step(*batches(first, 3)) == pytest.approx(expected, abs=1e-5)
        found, wanted = (each.outputs | each.gradients for each in (real, simulated))
        assert list(found) == ["y", "v", "scale"]
        for key, array in wanted.items():
            np.testing.assert_allclose(found[key], array, atol=1e-5, strict=True)
    assert machine.sessions[0].calls.count("run") == runs
    assert_same_state(real, simulated)


@pytest.mark.parametrize(
    ("optimizer", "kept"), [(AdamW(0.1, epsilon=0.01), 3), (SGD(0.1, 0.8, max_grad_norm=1), 4)]
)
def test_a_bad_loss_inside_a_call_is_found_at_its_step(optimizer, kept, monkeypatch):
    monkeypatch.setattr("ipu_bridge.runtime.popart.training.STEPS_PER_SNAPSHOT", 2)
    real, simulated = trainer("ipu", optimizer, batches_per_step=3), trainer("simulator", optimizer)
    real.step(*batches(0, 3))
    x, labels = batches(3, 3)
    x[30] = np.nan
    with pytest.raises(ipu_bridge.TrainingError, match=f"at step 5.*after step {kept}"):
        real.step(x, labels)
    simulated.fit(map(batch, range(kept)), progress=False)
    assert real.steps == kept
    assert real.evaluate(*batch(9)) == pytest.approx(simulated.evaluate(*batch(9)), abs=1e-4)


def test_rounding_and_offloading_reach_the_session_that_trains(machine):
    options = {"stochastic_rounding": True, "offload_optimizer_state": True, "precision": "fp16"}
    learner = trainer("ipu", Adam(0.1), **options)
    learner.fit(map(batch, range(2)), progress=False)
    learner.evaluate(*batch(2))
    location = "optimizerStateTensorLocationSettings.location.storage"
    found = [(s.options["enableStochasticRounding"], s.options[location]) for s in machine.sessions]
    assert found == [(True, "OffChip"), (False, "OnChip")]
    assert len(set(machine.sessions[0].seeds)) == 2


def test_only_what_is_compiled_in_makes_another_cached_engine(tmp_path):
    def engines_after(optimizer):
        with trainer("ipu", optimizer, cache_dir=tmp_path) as learner:
            learner.step(*batch(0))
        return len(list(tmp_path.iterdir()))

    optimizers = [RMSprop(0.1), RMSprop(0.2), RMSprop(0.1, tf_variant=True), RMSprop(0.1, 0.5)]
    assert list(map(engines_after, optimizers)) == [1, 1, 2, 3]
