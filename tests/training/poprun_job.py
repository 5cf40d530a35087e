"""A training script for mpiexec, on the simulator or as poprun would start it on the double.

poprun_job.py FOLDER SCENARIO OPTIMIZER [DRIVER_FOLDER]
"""

import atexit
import os
import sys
from pathlib import Path

import numpy as np

import ipu_bridge
from ipu_bridge.runtime import processes
from ipu_bridge.runtime.popart import training
from tests.popart_double import backend
from tests.training.models import NORMED, batch, optimizer_of

RANK = int(os.environ["PMI_RANK"])


def own(trainer, step):
    return tuple(map(trainer.shard, batch(step)))


def everything(trainer, folder):
    """Whatever moves weights, called by both processes and by one alone."""
    losses = []
    for step in range(7):
        losses.append(trainer.step(*own(trainer, step)))
        if (step, RANK) == (0, 0):
            trainer.export_onnx(folder / "model.onnx")
        if (step, RANK) == (1, 0):
            trainer.save_checkpoint(folder / "early.npz")
        if (step, RANK) == (2, 1):
            losses += [trainer.evaluate(*batch(9)), trainer.evaluate(*batch(10))]
    trainer.step(*(array[:8] for array in own(trainer, 7)))  # another graph
    trainer.load_checkpoint(folder / "early.npz")
    batches = [own(trainer, step) for step in range(3)]
    losses += trainer.fit(
        batches, checkpoint=folder / "fit.npz", checkpoint_every=2, progress=False
    )
    trainer.step(*own(trainer, 8))
    trainer.close()
    np.savez(folder / f"result{RANK}.npz", losses=losses, **trainer.weights)


def read_after_the_other_has_finished(trainer, folder):
    losses = [trainer.step(*own(trainer, 0))]
    if RANK == 0:
        np.savez(folder / "result0.npz", losses=losses, **trainer.weights)


def read_after_fit_while_the_other_waits(trainer, folder):
    from mpi4py import MPI

    losses = trainer.fit([own(trainer, 0)], progress=False)
    if RANK == 0:
        np.savez(folder / "result0.npz", losses=losses, **trainer.weights)
    MPI.COMM_WORLD.Barrier()


def read_after_a_step_while_the_other_waits(trainer, folder):
    from mpi4py import MPI

    processes.SUMMONS_SECONDS = 0.5
    trainer.step(*own(trainer, 0))
    if RANK == 0:
        trainer.save_checkpoint(folder / "state.npz")
    MPI.COMM_WORLD.Barrier()


def step_on_different_shapes(trainer, folder):
    trainer.step(*(array[: 4 + 4 * RANK] for array in batch(0)))


def infer_alone(trainer, folder):
    trainer.step(*own(trainer, 0))
    trainer.close()
    if RANK == 0:
        ipu_bridge.compile(trainer, replicas=2)(batch(0)[0])


def main(folder, scenario, optimizer, driver_folder=None):
    training.STEPS_PER_SNAPSHOT = 3
    if driver_folder:
        ipu_bridge.__path__.append(driver_folder)
        backend.current = machine = backend.Machine([backend.Device(1), backend.Device(2)])
        atexit.register(lambda: Path(folder, f"backend{RANK}").write_text(machine.popdist.state))
        os.environ.update(
            POPDIST_NUM_TOTAL_REPLICAS="4",
            POPDIST_NUM_LOCAL_REPLICAS="2",
            POPDIST_REPLICA_INDEX_OFFSET=str(2 * RANK),
            POPDIST_NUM_IPUS_PER_REPLICA="1",
        )
    trainer = ipu_bridge.Trainer(
        NORMED,
        loss="cross_entropy",
        optimizer=optimizer_of(optimizer),
        replicas=2,
        device="ipu" if driver_folder else "simulator",
    )
    globals()[scenario](trainer, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
