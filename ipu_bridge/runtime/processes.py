"""The processes that train one model together, over MPI; alone, there is one and no MPI.

Every exchange begins with a roll call, which a process also answers when it exits. So one that
leaves early, or makes another call than the rest, ends the job and does not leave it waiting.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import Error, TrainingError

_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # Open MPI and poprun; MPICH and its kin
_CALLS = ("exit", "step", "load or create a Trainer", "fit")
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
        self._report_exception, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)

    def _abort(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._report_exception(kind, error, trace)
        sys.stderr.flush()
        self._mpi.COMM_WORLD.Abort(1)

    def _answers(self, call: str, flag: bool = True) -> Array:
        answers = np.empty((self.size, 2), np.int8)
        self._world.Allgather(np.array([_CALLS.index(call), flag], np.int8), answers)
        return answers

    def _roll_call(self, call: str, flag: bool = True) -> bool:
        answers = self._answers(call, flag)
        for rank, other in enumerate(answers[:, 0]):
            if _CALLS[other] != call:
                atexit.unregister(self._leave)
                atexit.register(self._mpi.COMM_WORLD.Abort, 1)
                raise TrainingError(
                    f"Rank {self.rank} wants to {call}, but rank {rank} to {_CALLS[other]}."
                )
        return bool(answers[:, 1].all())

    def _leave(self) -> None:
        if not self._mpi.Is_finalized() and self._answers("exit")[:, 0].any():
            print(
                f"ipu_bridge: rank {self.rank} exited while others still train.",
                file=sys.stderr,
                flush=True,
            )
            self._mpi.COMM_WORLD.Abort(1)

    def sum(self, arrays: Sequence[Array]) -> list[Array]:
        self._roll_call("step")
        joined = np.concatenate([array.ravel() for array in arrays])
        self._world.Allreduce(self._mpi.IN_PLACE, joined)
        parts = np.split(joined, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def all(self, condition: bool) -> bool:
        return self._roll_call("fit", condition)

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


@functools.cache
def processes() -> Processes:
    several = any(os.environ.get(name, "1") != "1" for name in _LAUNCHER_SIZES)
    return _MpiProcesses() if several else Processes()
