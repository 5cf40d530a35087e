"""The checkpoints that the release wrote resume to the end of an unbroken run."""

import shutil

import numpy as np
import pytest

from tests.released.checkpoints import FOLDER, INTERRUPTED, RUNS, SAVED_AT, SEED
from tests.support import assert_close

# Adam divides by small numbers, which magnifies the rounding of another processor.
TOLERANCE = 1e-4


def assert_ends_as_released(name, trainer, losses):
    expected = dict(np.load(FOLDER / f"{name}_unbroken.npz"))
    all_losses = expected.pop("losses")
    assert trainer.steps == len(all_losses)
    assert_close(losses, all_losses[-len(losses) :], TOLERANCE)
    assert trainer.weights.keys() == expected.keys()
    for weight, value in expected.items():
        assert_close(trainer.weights[weight], value, TOLERANCE)


@pytest.mark.parametrize("name", RUNS)
def test_an_unbroken_run_ends_as_it_did(name):
    trainer, batches = RUNS[name](SEED)
    assert_ends_as_released(name, trainer, trainer.fit(batches, progress=False))


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes(name, saved_again, tmp_path):
    trainer, batches = RUNS[name]()
    assert trainer.load_checkpoint(FOLDER / f"{name}.npz")
    if saved_again:
        trainer.save_checkpoint(tmp_path / "again.npz")
        trainer, _ = RUNS[name]()
        assert trainer.load_checkpoint(tmp_path / "again.npz")
    assert trainer.steps == SAVED_AT
    stored = np.load(FOLDER / f"{name}.npz")
    for weight, value in trainer.weights.items():
        assert_close(value, stored[f"weight/{weight}"], 0)
    assert_ends_as_released(name, trainer, [trainer.step(*batch) for batch in batches[SAVED_AT:]])


def test_fit_passes_over_the_batches_that_it_had_seen(tmp_path):
    name = INTERRUPTED.__name__
    path = shutil.copy(FOLDER / f"{name}.npz", tmp_path)
    trainer, batches = INTERRUPTED()
    losses = trainer.fit(batches, checkpoint=path, progress=False)
    assert len(losses) == len(batches) - SAVED_AT
    assert_ends_as_released(name, trainer, losses)
