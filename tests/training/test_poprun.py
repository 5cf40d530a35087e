"""Two real processes on the double, where every device program is a barrier between them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.training.test_processes import MPIEXEC

pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich package")


def job(folder, *arguments):
    folder.mkdir(exist_ok=True)
    script = [sys.executable, "-m", "tests.training.poprun_job", folder, *arguments]
    root = Path(__file__).parents[2]
    command = [MPIEXEC, "-n", "2", *script]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("scenario", "optimizer"),
    [
        ("everything", "sgd"),
        ("everything", "momentum"),  # which the host updates
        ("read_after_the_other_has_finished", "adamw"),
        ("read_after_fit_while_the_other_waits", "adamw"),
    ],
)
def test_a_job_gives_what_the_simulator_gives(scenario, optimizer, driver_folder, tmp_path):
    simulated, real = tmp_path / "simulated", tmp_path / "real"
    for folder, driver in ((simulated, []), (real, [driver_folder])):
        done = job(folder, scenario, optimizer, *driver)
        assert done.returncode == 0, done.stderr
    assert [(real / f"backend{rank}").read_text() for rank in (0, 1)] == ["finalized"] * 2
    results = list(simulated.glob("result*"))
    assert results
    for path in results:
        found = np.load(real / path.name)
        for name, expected in np.load(path).items():
            np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("read_after_a_step_while_the_other_waits", "read or save them in every process"),
        ("step_on_different_shapes", "inputs of the same shapes"),
        ("infer_alone", "use their IPUs together|exited while others"),
    ],
)
def test_what_would_hang_is_an_error(scenario, message, driver_folder, tmp_path):
    done = job(tmp_path, scenario, "adamw", driver_folder)
    assert done.returncode != 0
    assert re.search(message, done.stderr), done.stderr
