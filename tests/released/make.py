"""Write the stored files of this folder. It must be run with the code of release 2759b38.

The files stand for those that users have, so later code must never write them again. From the
project's root, with a built checkout of that commit in RELEASE:

    PYTHONPATH=RELEASE:. python tests/released/make.py
"""

import contextlib
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import ipu_bridge
from tests.released import checkpoints, executables, surface

RELEASE_DIGEST = "822c5436e84a2ab4"  # the start of the SHA-256 of its Python sources


def require_the_release():
    package = Path(ipu_bridge.__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    if not hashlib.sha256(sources).hexdigest().startswith(RELEASE_DIGEST):
        sys.exit(f"{package} is not the code of release 2759b38.")


def write_executables():
    executables.FOLDER.mkdir(exist_ok=True)
    for name, case in executables.CASES.items():
        path = executables.FOLDER / f"{name}.ipub"
        ipu_bridge.compile(case.source, **case.options).save(path)
        described = executables.describe(ipu_bridge.load(path), case)
        path.with_suffix(".json").write_text(json.dumps(described) + "\n")


def interrupted(batches):
    yield from batches[: checkpoints.SAVED_AT]
    raise InterruptedError


def write_checkpoints():
    """Beside each goes the end of the same run without a break: its losses and weights."""
    checkpoints.FOLDER.mkdir(exist_ok=True)
    for name, run in checkpoints.RUNS.items():
        path = checkpoints.FOLDER / f"{name}.npz"
        path.unlink(missing_ok=True)
        trainer, batches = run(checkpoints.SEED)
        if run is checkpoints.INTERRUPTED:
            with contextlib.suppress(InterruptedError):
                trainer.fit(interrupted(batches), checkpoint=path, checkpoint_every=1)
        else:
            for batch in batches[: checkpoints.SAVED_AT]:
                trainer.step(*batch)
            trainer.save_checkpoint(path)
        unbroken, _ = run(checkpoints.SEED)
        losses = unbroken.fit(batches, progress=False)
        np.savez(checkpoints.FOLDER / f"{name}_unbroken.npz", losses=losses, **unbroken.weights)


def write_surface():
    with tempfile.TemporaryDirectory() as folder:
        facts = {name: part(Path(folder)) for name, part in surface.PARTS.items()}
    surface.FILE.write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    require_the_release()
    write_executables()
    write_checkpoints()
    write_surface()
