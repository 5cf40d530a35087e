"""Run a generator's batch on a thread of its own, while jobs come and go."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable

from ipu_bridge.errors import DeviceError
from ipu_bridge.generation.batch import RunningBatch, Text
from ipu_bridge.generation.completions import Completion, Piece
from ipu_bridge.generation.engine import Engine


class Job:
    """The texts of one request. They fail together.

    The scheduler's thread gives `report` each piece, or one error. It must not wait or raise.
    """

    def __init__(
        self, completions: Iterable[Completion], report: Callable[[Piece | Exception], None]
    ) -> None:
        self.without_row, self.report = deque(completions), report
        self.is_withdrawn = False


class Scheduler:
    """Texts get rows in the order of their arrival. Any thread may call the public methods."""

    def __init__(self, engine: Engine, on_step: Callable[[int], None]) -> None:
        """`on_step` gets the number of texts in each step."""
        self._engine, self._on_step = engine, on_step
        self._changed = threading.Condition()  # guards the next two
        self._waiting: deque[Job] = deque()
        self._is_closed = False
        self._running: dict[Text, tuple[Job, Completion]] = {}  # the thread's own
        self._thread = threading.Thread(target=self._run, name="ipu_bridge texts", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """The jobs that have a text without a row."""
        return len(self._waiting)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closed:
                raise DeviceError("The generator is closed.")
            self._waiting.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        """It leaves the queue now, and its rows after the step that is running."""
        with self._changed:
            job.is_withdrawn = True
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self) -> None:
        """Waits for the step that is running. Unfinished jobs fail."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        try:
            with self._engine.turn() as batch:
                while self._fill(batch):
                    self._step(batch)
        finally:
            with self._changed:
                self._is_closed = True
            jobs = [*self._waiting, *(job for job, _ in self._running.values())]
            self._fail(jobs, DeviceError("The generator is closed."))

    def _fill(self, batch: RunningBatch) -> bool:
        """Wait until the batch has a text. False once closed."""
        with self._changed:
            for text in [text for text, (job, _) in self._running.items() if job.is_withdrawn]:
                self._leave(batch, text)
            self._changed.wait_for(lambda: self._running or self._waiting or self._is_closed)
            while self._waiting and batch.free_rows:
                job = self._waiting[0]
                completion = job.without_row.popleft()
                if not job.without_row:
                    self._waiting.popleft()
                self._running[completion.text] = job, completion
                batch.admit([completion.text])
            return not self._is_closed

    def _step(self, batch: RunningBatch) -> None:
        self._on_step(len(self._running))
        try:
            grown = self._advance(batch)
        except Exception as error:
            failed = [text for text in self._running if text.has_failed] or self._running
            self._fail([self._running[text][0] for text in failed], error)
            return
        for text in grown:
            job, completion = self._running[text]
            piece = completion.newest_piece()
            if piece.finish_reason:
                self._leave(batch, text)
            job.report(piece)

    def _advance(self, batch: RunningBatch) -> list[Text]:
        """A fault of the device gets a second try, since loading it again may clear that."""
        try:
            return batch.advance()
        except DeviceError:
            if any(text.has_failed for text in self._running):
                raise
        return batch.advance()

    def _leave(self, batch: RunningBatch, text: Text) -> None:
        del self._running[text]
        if not text.finish_reason:  # else the batch has released it
            batch.release(text)

    def _fail(self, jobs: Iterable[Job], error: Exception) -> None:
        for job in jobs:
            if not job.is_withdrawn:
                self.withdraw(job)
                job.report(error)
