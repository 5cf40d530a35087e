"""The processes that train one model together, over MPI; alone, there is one and no MPI.

Every exchange begins with a roll call, which a process also answers when it exits. So one that
leaves early, or makes another call than the rest, ends the job and does not leave it waiting.
One process may also summon the others, who then help it from whichever roll call they reach next.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import Error, TrainingError

_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # Open MPI and poprun; MPICH and its kin
USE_IPUS = "use the IPUs"
_SUMMON = "read the weights"
_CALLS = ("exit", "step", "load or create a Trainer", "fit", USE_IPUS, _SUMMON)
# The others may be waiting for this process in the program's own code, where nothing reaches them.
SUMMONS_SECONDS = 600.0
_POLL_SECONDS = 1e-3
_T = TypeVar("_T")


class Processes:
    rank, size = 0, 1

    def sum(self, arrays: Sequence[Array]) -> list[Array]:
        return list(arrays)

    def all(self, condition: bool) -> bool:
        return condition

    def from_first(self, make: Callable[[], _T]) -> _T:
        """What `make` returns in the first process, or the error that it raises there."""
        return make()

    def meet(self, call: str, detail: int) -> None:
        """Return when all have come, or raise if they differ in `call` or `detail`."""

    def offer(self, task: Callable[[], None] | None) -> None:
        """Set what this process does when another summons it."""

    def summon(self, task: Callable[[], None]) -> None:
        """Run `task`, while each of the others runs the same or the one that it has offered."""
        task()

    def at_exit(self, stop: Callable[[], None]) -> None:
        """Call `stop` when all have finished."""
        atexit.register(stop)
        os.register_at_fork(after_in_child=functools.partial(atexit.unregister, stop))


class _MpiProcesses(Processes):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError) as error:
            raise TrainingError(
                f"Several processes need the `mpi` extra and an MPI library ({error})."
            ) from None
        self._mpi, self._world = MPI, pkl5.Intracomm(MPI.COMM_WORLD.Dup())
        self.rank, self.size = self._world.rank, self._world.size
        if self.size == 1:
            raise TrainingError(
                "The launcher is of another MPI than the library that mpi4py found."
            )
        self._offered: Callable[[], None] | None = None
        self._stops: list[Callable[[], None]] = []
        self._report_exception, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)
        self._is_inherited = False
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A child, such as a data loader's worker, is no member of the job."""
        self._is_inherited = True
        sys.excepthook = self._report_exception
        atexit.unregister(self._leave)

    def _abort(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._report_exception(kind, error, trace)
        sys.stderr.flush()
        self._mpi.COMM_WORLD.Abort(1)

    def _fatal(self, message: str) -> TrainingError:
        """An error after which the processes are out of step, so that exiting ends the job."""
        atexit.unregister(self._leave)
        atexit.register(self._mpi.COMM_WORLD.Abort, 1)
        return TrainingError(message)

    def _answers(self, call: str, detail: int = 0, seconds: float | None = None) -> Array:
        """A row for each process: its call, its detail, and whether it has offered a task."""
        if self._is_inherited:
            raise TrainingError("A forked process cannot train with the job of its parent.")
        own = np.array([_CALLS.index(call), detail, self._offered is not None], np.int64)
        answers = np.empty((self.size, len(own)), np.int64)
        request, start = self._world.Iallgather(own, answers), time.monotonic()
        while seconds is not None and not request.Test():
            if time.monotonic() - start > seconds:
                self._unanswered = (request, own, answers)  # MPI may still write to them
                raise self._fatal(
                    f"Rank {self.rank} waited {seconds:g} s for the others to {call} with it. "
                    "Under poprun, read or save them in every process."
                )
            time.sleep(_POLL_SECONDS)
        request.Wait()
        return answers

    def _help(self, answers: Array) -> None:
        task, self._offered = self._offered, None
        if task is None or not answers[:, 2].all():
            raise self._fatal("Under poprun, read this trainer's weights in every process.")
        task()

    def _answers_after_helping(self, call: str, detail: int = 0) -> Array:
        while _CALLS.index(_SUMMON) in (answers := self._answers(call, detail))[:, 0]:
            self._help(answers)
        return answers

    def _roll_call(self, call: str, detail: int = 0) -> Array:
        """Every process's `detail`."""
        answers = self._answers_after_helping(call, detail)
        for rank, other in enumerate(answers[:, 0]):
            if _CALLS[other] != call:
                message = f"Rank {self.rank} wants to {call}, but rank {rank} to {_CALLS[other]}."
                if USE_IPUS in (call, _CALLS[other]):
                    message += " Under poprun, all processes must use their IPUs together."
                raise self._fatal(message)
        return answers[:, 1]

    def _leave(self) -> None:
        if self._mpi.Is_finalized():
            return
        try:
            if self._answers_after_helping("exit")[:, 0].any():
                raise TrainingError(f"rank {self.rank} exited while others still train.")
            for stop in self._stops:
                stop()
        except Error as error:
            print(f"ipu_bridge: {error}", file=sys.stderr, flush=True)
            self._mpi.COMM_WORLD.Abort(1)

    def sum(self, arrays: Sequence[Array]) -> list[Array]:
        self._roll_call("step")
        joined = np.concatenate([array.ravel() for array in arrays])
        self._world.Allreduce(self._mpi.IN_PLACE, joined)
        parts = np.split(joined, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def all(self, condition: bool) -> bool:
        return bool(self._roll_call("fit", condition).all())

    def from_first(self, make: Callable[[], _T]) -> _T:
        self._roll_call("load or create a Trainer")
        made: Any = None
        if self.rank == 0:
            try:
                made = make()
            except Error as error:
                made = error
        made = self._world.bcast(made)
        if isinstance(made, Error):
            raise made
        return made

    def meet(self, call: str, detail: int) -> None:
        if (self._roll_call(call, detail) != detail).any():
            raise self._fatal(
                "The processes use their IPUs in different ways. Under poprun, all must run the "
                "same graphs in the same order, on inputs of the same shapes."
            )

    def offer(self, task: Callable[[], None] | None) -> None:
        self._offered = task

    def summon(self, task: Callable[[], None]) -> None:
        self._offered = task
        self._help(self._answers(_SUMMON, seconds=SUMMONS_SECONDS))

    def at_exit(self, stop: Callable[[], None]) -> None:
        self._stops.append(stop)


@functools.cache
def processes() -> Processes:
    several = any(os.environ.get(name, "1") != "1" for name in _LAUNCHER_SIZES)
    return _MpiProcesses() if several else Processes()
