import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ipu_bridge.training import checkpoint

MPIEXEC = Path(sys.executable).with_name("mpiexec")
pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich package")


def job(folder, ranks=1, fate="", **environment):
    folder.mkdir(exist_ok=True)
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, "-m", "tests.training.job", folder, fate]
    root = Path(__file__).parents[2]
    return subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, timeout=120
    ).returncode


def weights(folder, rank=0):
    return np.concatenate([w.ravel() for w in np.load(folder / f"weights{rank}.npz").values()])


def test_two_ranks_equal_one_process_on_the_doubled_batch(tmp_path):
    assert job(tmp_path / "one") == job(tmp_path / "two", 2) == 0
    assert np.array_equal(weights(tmp_path / "two", 0), weights(tmp_path / "two", 1))
    np.testing.assert_allclose(
        weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    ("ranks", "fate"), [(1, "kill"), (2, "kill"), (2, "raise"), (2, "exit"), (2, "interrupt")]
)
def test_a_dead_rank_ends_the_job_and_resuming_equals_an_unbroken_run(ranks, fate, tmp_path):
    assert job(tmp_path / "broken", ranks, fate, RATIO="0.3") != 0
    assert [path.name for path in (tmp_path / "broken").iterdir()] == ["state.npz"]
    steps = checkpoint.load(tmp_path / "broken" / "state.npz").steps
    assert steps == (7 if fate == "interrupt" else 5)
    assert (
        job(tmp_path / "broken", ranks, RATIO="0.3")
        == job(tmp_path / "whole", ranks, RATIO="0.3")
        == 0
    )
    assert np.array_equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
