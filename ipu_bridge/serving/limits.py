"""What clients may ask of a server, and how it says no."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ipu_bridge.base.checks import count, number
from ipu_bridge.compiler.remedies import without_remedies
from ipu_bridge.errors import CompileError, Error, InputError

if TYPE_CHECKING:
    from ipu_bridge.executable.executable import Entry, Executable
    from ipu_bridge.interface.signature import Shapes

MAX_STEPS_PER_REQUEST = 1024
BODIES_IN_MEMORY = 16  # of the largest size, over all requests
ANSWERS_IN_MEMORY = 8
JSON_VALUE_BYTES = 32  # what a number takes as a Python object in a list
_FAILURES_PER_SHAPE = 8


class Rejection(Error):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 64 * 2**20  # as sent, and after decompression
    max_answer_bytes: int = 256 * 2**20
    max_queue: int = 256  # requests waiting for one model
    max_wait_ms: float = 5.0  # for a batch to fill
    max_shapes: int = 8  # compiled for one model
    body_timeout: float = 30.0

    def __post_init__(self) -> None:
        count("max_body_bytes", self.max_body_bytes, 2**40)
        count("max_answer_bytes", self.max_answer_bytes, 2**40)
        count("max_queue", self.max_queue)
        count("max_shapes", self.max_shapes, Limits.max_shapes)  # the most that a model keeps
        number("max_wait_ms", self.max_wait_ms, 0, 60_000)
        number("body_timeout", self.body_timeout, 0.001, 3600)

    def check_queue(self, waiting: int) -> None:
        if waiting >= self.max_queue:
            raise Rejection(429, f"The model's queue of {self.max_queue} is full. Try again.")

    def check_answer(self, size: int, subject: str) -> None:
        if size > self.max_answer_bytes:
            raise Rejection(
                413,
                f"{subject} take {size:,} bytes; the limit is {self.max_answer_bytes:,}. Send "
                "fewer rows, and ask for binary data.",
            )


class Allowance:
    """The bytes that all requests together hold."""

    def __init__(self, limit: int) -> None:
        self._limit, self.held = limit, 0

    def check(self, more: int = 0) -> None:
        if self.held + more > self._limit:
            raise Rejection(503, "The server holds too many requests. Try again.")

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.check(size)
        self.held += size
        try:
            yield
        finally:
            self.held -= size


class ShapeBudget:
    """Compiles so many shapes. Those that fail have a budget of their own, and are remembered."""

    def __init__(
        self, build: Callable[[str, Shapes], Executable], entry: Entry, limit: int
    ) -> None:
        self._build, self._declared, self._limit = build, entry.signature, limit
        self._batching, self._named = entry.batching, entry.batching.named
        self._compiled: list[Shapes] = []
        self._failed: dict[Shapes, str] = {}

    def check(self, shapes: Shapes) -> None:
        """Refuse shapes that have failed, and new ones once the budget is spent."""
        shapes = self._batching.largest_bucket(shapes)  # the buckets of a shape count as one
        if shapes in self._failed:
            raise InputError(self._failed[shapes])
        spent = (
            len(self._compiled) >= self._limit
            or len(self._failed) >= self._limit * _FAILURES_PER_SHAPE
        )
        if spent and shapes not in self._compiled:
            raise InputError(
                f"The server compiles no more shapes, so it cannot take {self._named(shapes)}. "
                f"Pad the inputs to one of {list(map(self._named, self._compiled))}."
            )

    def __call__(self, entry: str, shapes: Shapes) -> Executable:
        self.check(shapes)
        shapes = self._batching.largest_bucket(shapes)
        try:
            with without_remedies():
                executable = self._build(entry, shapes)
            # The simulator might exhaust the host on a shape that does not fit.
            if not all(variant.report.fits for variant in executable.entries[entry].variants):
                raise InputError("They are estimated not to fit the IPUs.")
        except (CompileError, InputError) as error:
            cause = self._declared.conflict(shapes) or str(error)[:2000]
            self._failed[shapes] = (
                f"The model cannot take the shapes {self._named(shapes)}. {cause}"
            )
            raise InputError(self._failed[shapes]) from None
        if shapes not in self._compiled:
            self._compiled.append(shapes)
        return executable
