"""Training through the real driver and PopART's double gives what the simulator gives."""

import itertools

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import Trainer
from tests.popart_double.backend import Device
from tests.training.models import MAX_NORM, NORMED, OPTIMIZERS, batch, optimizer_of

SPLITS = {
    "whole": {},
    "accumulated": {"gradient_accumulation": 3},
    "replicated": {"replicas": 2},
    "all": {"gradient_accumulation": 3, "replicas": 2, "num_ipus": 2, "pipelining": True},
}


@pytest.fixture(autouse=True)
def pod(machine):
    machine.devices += [Device(1), Device(2), Device(4)]


def trainer(device, optimizer, **options):
    return Trainer(NORMED, loss="cross_entropy", optimizer=optimizer, device=device, **options)


def assert_same_state(one, other):
    """Weights, statistics and moments, as a checkpoint holds them."""
    found, expected = one._variables.checkpoint(), other._variables.checkpoint()
    assert (found.steps, found.tensors.keys()) == (expected.steps, expected.tensors.keys())
    for name, tensors in expected.tensors.items():
        np.testing.assert_allclose(found.tensors[name], tensors, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_device_and_the_simulator_agree(name, split):
    grid = [(0.1, None, 256), (0.1, MAX_NORM, 256)]
    if split == "all":
        grid = itertools.product((0, 0.1), (None, MAX_NORM), (1, 256))
    for decay, max_norm, scale in grid:
        settings = {"optimizer": optimizer_of(name, decay, max_norm), "loss_scale": scale}
        simulated = trainer("simulator", **settings, **SPLITS[split])
        with trainer("ipu", **settings, **SPLITS[split]) as real:
            for step in range(4):
                expected = simulated.step(*batch(step))
                assert real.step(*batch(step)) == pytest.approx(expected, abs=1e-5), settings
        assert_same_state(real, simulated)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_half_precision_clips_as_hard_as_the_simulator(name):
    settings = {"optimizer": optimizer_of(name, 0), "precision": "fp16"}
    simulated, real = (trainer(device, **settings) for device in ("simulator", "ipu"))
    for learner in (simulated, real):
        learner.step(*batch(0))
    assert_same_state(real, simulated)


@pytest.mark.parametrize("max_norm", [None, MAX_NORM])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_may_move_between_devices_and_evaluate_on_the_way(name, max_norm, tmp_path):
    settings = {"optimizer": optimizer_of(name, max_grad_norm=max_norm), **SPLITS["accumulated"]}
    unbroken, path = trainer("simulator", **settings), tmp_path / "state"
    for leg, device in enumerate(("ipu", "simulator", "ipu")):
        with trainer(device, **settings) as learner:
            learner.load_checkpoint(path, missing_ok=True)
            for step in (2 * leg, 2 * leg + 1):
                learner.step(*batch(step))
                unbroken.step(*batch(step))
                expected = unbroken.evaluate(*batch(9))
                assert learner.evaluate(*batch(9)) == pytest.approx(expected, abs=1e-5)
        learner.save_checkpoint(path)
    assert_same_state(learner, unbroken)


@pytest.mark.parametrize(
    ("name", "decay", "max_norm", "stays"),
    [
        ("sgd", 0.1, MAX_NORM, True),
        ("nesterov", 0.1, None, True),
        ("adam", 0.1, None, True),
        ("adam", 0, MAX_NORM, True),
        ("adamw", 0.1, MAX_NORM, True),
        ("momentum", 0, MAX_NORM, False),
        ("adam", 0.1, MAX_NORM, False),
    ],
)
def test_weights_stay_on_the_device_or_a_warning_says_so(
    name, decay, max_norm, stays, machine, caplog
):
    trainer("ipu", optimizer_of(name, decay, max_norm)).step(*batch(0))
    assert ("weights_to_host" not in machine.sessions[0].calls) == stays
    assert ("the host updates the weights" not in caplog.text) == stays


@pytest.mark.parametrize(("name", "kept"), [("adamw", 2), ("momentum", 3)])
def test_training_goes_on_from_the_last_whole_weights(name, kept, monkeypatch):
    monkeypatch.setattr("ipu_bridge.runtime.popart.training.STEPS_PER_SNAPSHOT", 2)
    simulated, real = (
        trainer(d, optimizer_of(name), **SPLITS["accumulated"]) for d in ("simulator", "ipu")
    )
    x, labels = batch(3)
    with pytest.raises(ipu_bridge.TrainingError, match=f"step 4.*after step {kept}"):
        real.fit([*map(batch, range(3)), (x * np.nan, labels)], progress=False)
    real.step(*batch(kept))
    simulated.fit(map(batch, range(kept + 1)), progress=False)
    assert_same_state(real, simulated)
