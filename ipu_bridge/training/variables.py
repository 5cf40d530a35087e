"""What training changes, where it is held, and its way to and from checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.executable.executable import SEED, STEPS, buffer_variable, weight_variable
from ipu_bridge.runtime.processes import processes
from ipu_bridge.runtime.runner import Runner
from ipu_bridge.training import checkpoint as checkpoints
from ipu_bridge.training.buffers import Buffers
from ipu_bridge.training.checkpoint import Checkpoint
from ipu_bridge.training.selection import Selection

# Given the names of the trained tensors, the runner that trains and the one that evaluates.
MakeRunners = Callable[[frozenset[str]], tuple[Runner, Runner]]


class Variables:
    """Owns a trainer's weights, moments and buffers, and the runners whose sessions hold them."""

    runner: Runner
    evaluator: Runner
    batches_seen: int  # by the `fit` that is under way

    def __init__(
        self,
        selection: Selection,
        buffers: Buffers,
        make_runners: MakeRunners,
        seed: int,
        on_load: Callable[[int], None],
    ) -> None:
        """`on_load` is told the steps of each checkpoint that is loaded."""
        self._selection, self._buffers = selection, buffers
        self._make_runners, self._on_load = make_runners, on_load
        start = processes().from_first(lambda: selection.start(seed))
        self._first_step = start.steps
        self._begin(replace(start, buffers=buffers.initial))

    @property
    def steps(self) -> int:
        return int(self.runner.session.read([STEPS])[STEPS])

    def weights(self) -> dict[str, Array]:
        held = self._read_weights()
        trained = {name: held[weight_variable(name)].copy() for name in self._counts}
        counters = self._buffers.counters(self.steps - self._first_step)
        return trained | self._read_buffers() | counters

    def update_evaluator(self) -> None:
        if self.evaluator is not self.runner:
            self.evaluator.session.write(self._read_weights())

    def checkpoint(self) -> Checkpoint:
        keys = {
            name: [weight_variable(name, index) for index in range(count)]
            for name, count in self._counts.items()
        }
        held = self.runner.session.read([*itertools.chain(*keys.values()), SEED, STEPS])
        tensors = {name: tuple(held[key] for key in own) for name, own in keys.items()}
        kind = self._selection.optimizer.kind
        seed, steps = int(held[SEED]), int(held[STEPS])
        return Checkpoint(kind, seed, steps, self.batches_seen, tensors, self._read_buffers())

    def save(self, path: StrPath) -> None:
        state = self.checkpoint()  # in every process, since all take part in the transfer
        if processes().rank == 0:
            checkpoints.save(state, path)

    def load(self, path: StrPath, missing_ok: bool) -> bool:
        """Returns whether there was a file."""

        def read() -> Checkpoint | None:
            if missing_ok and not as_path(path).exists():
                return None
            stored = self._selection.check(checkpoints.load(path), path)
            self._buffers.check(stored.buffers, path)
            return stored

        if (found := processes().from_first(read)) is None:
            return False
        if found.tensors.keys() == self._counts.keys():
            self.restore(found)
        else:  # other tensors are trained, which needs other graphs
            self.runner.close()
            self._begin(found)
        self._on_load(found.steps)
        return True

    def restore(self, checkpoint: Checkpoint) -> None:
        """Give the sessions these values, which are of the tensors that they train."""
        variables = {STEPS: np.array(checkpoint.steps), SEED: np.array(checkpoint.seed)}
        for name, tensors in checkpoint.tensors.items():
            variables.update((weight_variable(name, i), x) for i, x in enumerate(tensors))
        variables.update((buffer_variable(name), x) for name, x in checkpoint.buffers.items())
        self.runner.session.write(variables)
        self.batches_seen = checkpoint.batches_seen

    def _read_buffers(self) -> dict[str, Array]:
        names = {name: buffer_variable(name) for name in self._buffers.initial}
        held = self.runner.session.read(names.values()) if names else {}
        return self._buffers.in_own_dtypes({name: held[key] for name, key in names.items()})

    def _read_weights(self) -> dict[str, Array]:
        return dict(self.runner.session.read(list(map(weight_variable, self._counts))))

    def _begin(self, start: Checkpoint) -> None:
        # For each trained tensor, the number of its variables: itself and its moments.
        self._counts = {name: len(tensors) for name, tensors in start.tensors.items()}
        self.runner, self.evaluator = self._make_runners(frozenset(self._counts))
        self.restore(start)
