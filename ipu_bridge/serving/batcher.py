"""The queue of one model, which joins waiting requests into batches."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import InputError, StoppedOnData
from ipu_bridge.serving.limits import Limits, Rejection

Tensors = Mapping[str, Array]


class _Refusal(NamedTuple):
    """Not an exception, whose traceback would keep its batch's tensors until the collector ran."""

    status: int
    message: str


class _Job(NamedTuple):
    inputs: Tensors
    rows: int
    kind: object  # jobs of one kind can be joined
    deadline: float
    answer: asyncio.Future[Tensors | _Refusal]


class Batcher:
    def __init__(
        self,
        run: Callable[[Tensors], Tensors],
        batch_axes: Callable[[], Mapping[str, int]],
        step_rows: int,
        limits: Limits,
        on_batch: Callable[[int], None],
    ) -> None:
        """`step_rows` fill the device once; 0 if requests cannot be joined.

        `batch_axes` says where each result of the latest run has its rows.
        """
        self._batch_axes = batch_axes
        self._run, self._step_rows, self._limits, self._on_batch = run, step_rows, limits, on_batch
        self.waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None
        self._arrived = asyncio.Event()
        self._is_crowded = False

    async def submit(self, inputs: Tensors) -> Tensors:
        skip = bool(self._step_rows)
        kind = tuple([x.shape[skip:] for x in inputs.values()])
        if len(self.waiting) >= self._limits.max_queue:
            self.waiting = deque(filter(_is_awaited, self.waiting))
        self._limits.check_queue(len(self.waiting))
        loop = asyncio.get_running_loop()
        rows = len(next(iter(inputs.values()))) if skip else 1
        deadline = loop.time() + self._limits.max_wait_ms / 1e3
        job = _Job(inputs, rows, kind, deadline, loop.create_future())
        self.waiting.append(job)
        self._arrived.set()
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        if isinstance(outcome := await job.answer, _Refusal):
            raise Rejection(*outcome)
        return outcome

    async def _work(self) -> None:
        while self.waiting:
            if self._is_crowded:  # a lone client would wait for nothing
                await self._until_full()
            if not (jobs := [*filter(_is_awaited, self._take())]):
                continue
            outcomes = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._outcomes, jobs
            )
            self._is_crowded = self._step_rows > 0 and len(jobs) + len(self.waiting) > 1
            for job, outcome in zip(jobs, outcomes, strict=True):
                if job.answer.done():
                    continue
                if isinstance(outcome, Exception):
                    job.answer.set_exception(outcome)
                else:
                    job.answer.set_result(outcome)

    async def _until_full(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(self.waiting[0].deadline):
                while (
                    sum(job.rows for job in itertools.islice(self.waiting, self._step_rows))
                    < self._step_rows
                ):
                    self._arrived.clear()
                    await self._arrived.wait()

    def _take(self) -> list[_Job]:
        """The oldest job, and those that fit in the rows that it leaves empty."""
        jobs, passed = [self.waiting.popleft()], []
        room = -jobs[0].rows % self._step_rows if self._step_rows else 0
        while room and self.waiting:
            job = self.waiting.popleft()
            if job.kind == jobs[0].kind and job.rows <= room:
                jobs.append(job)
                room -= job.rows
            else:
                passed.append(job)
        self.waiting.extendleft(reversed(passed))
        return jobs

    def _outcomes(self, jobs: Sequence[_Job]) -> list[Tensors | _Refusal | Exception]:
        try:
            results = self._joined(jobs)
        except (InputError, StoppedOnData) as error:  # one request's values must not fail the rest
            if len(jobs) == 1:
                return [_Refusal(400, str(error))]
            return [self._outcomes([job])[0] for job in jobs]
        except Exception as error:
            return [error] * len(jobs)
        self._on_batch(len(jobs))
        return [*results]

    def _joined(self, jobs: Sequence[_Job]) -> list[Tensors]:
        if len(jobs) == 1:
            return [self._run(jobs[0].inputs)]
        results = self._run(
            {name: np.concatenate([job.inputs[name] for job in jobs]) for name in jobs[0].inputs}
        )
        edges = itertools.pairwise(itertools.accumulate((job.rows for job in jobs), initial=0))
        before = {name: (slice(None),) * axis for name, axis in self._batch_axes().items()}
        return [
            {
                # An output without rows gives its rank as its axis, and is returned whole.
                name: array[*before[name], start:stop] if len(before[name]) < array.ndim else array
                for name, array in results.items()
            }
            for start, stop in edges
        ]


def _is_awaited(job: _Job) -> bool:
    """When a client goes, its handler is cancelled, and the answer with it."""
    return not job.answer.done()
