"""One served generator: prompts in, text out. It knows no protocol."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from ipu_bridge.errors import OptionError
from ipu_bridge.generation.completions import Piece, Prepared, TextRequest, prepare
from ipu_bridge.generation.generator import Generator
from ipu_bridge.generation.scheduler import Job, Scheduler
from ipu_bridge.serving.limits import Limits
from ipu_bridge.serving.metrics import Metrics


class Reply:
    """The texts of one request, as they come. Unread pieces wait here, and hold up no step."""

    def __init__(self, prepared: Prepared) -> None:
        self.texts, self.prompt_tokens = len(prepared.completions), prepared.prompt_tokens
        self.new_tokens = 0  # of the pieces that have been read
        self._loop = asyncio.get_running_loop()
        self._unread: asyncio.Queue[Piece | Exception] = asyncio.Queue()

    def put(self, event: Piece | Exception) -> None:
        """For the scheduler's thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            self._loop.call_soon_threadsafe(self._unread.put_nowait, event)

    async def pieces(self) -> AsyncIterator[Piece]:
        """One for each token, until every text has had its `finish_reason`."""
        unfinished = self.texts
        while unfinished:
            event = await self._unread.get()
            if isinstance(event, Exception):
                raise event
            self.new_tokens += 1
            unfinished -= event.finish_reason is not None
            yield event


class TextEndpoint:
    """It has the generator to itself, and closes it."""

    def __init__(self, name: str, generator: Generator, limits: Limits, metrics: Metrics) -> None:
        if generator._engine.compiled.reads_features:
            raise OptionError(
                f"The model {name!r} cannot be served: it reads speech, and not a prompt. In "
                "Python, give its input_features to Generator.generate."
            )
        try:
            self._tokenizer = generator.tokenizer
        except OptionError as error:
            raise OptionError(f"The model {name!r} cannot be served. {error}") from None
        self.name, self.generator, self._limits = name, generator, limits
        self.loaded_at = int(time.time())
        self._preparing = 0
        self._preparer = ThreadPoolExecutor(1, "ipu_bridge prompts")
        self._scheduler = Scheduler(generator._engine, metrics.batches.labels(name).observe)
        metrics.queued.labels(name).set_function(self._queued)

    @property
    def is_ready(self) -> bool:
        """False after a fault of the IPUs that loading the model again does not clear."""
        return self._scheduler.is_alive and not self.generator.device.fault

    def close(self) -> None:
        self._preparer.shutdown(cancel_futures=True)
        self._scheduler.close()
        self.generator.close()

    @contextlib.asynccontextmanager
    async def generating(self, request: TextRequest) -> AsyncIterator[Reply]:
        """Entering checks and queues the request. Leaving frees its rows or its place."""
        prepared = await self._prepared(request)
        reply = Reply(prepared)
        job = Job(prepared.completions, reply.put)
        self._scheduler.submit(job)
        try:
            yield reply
        finally:
            self._scheduler.withdraw(job)

    async def _prepared(self, request: TextRequest) -> Prepared:
        self._limits.check_queue(self._queued())
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._preparer, prepare, request, self.generator._engine, self._tokenizer
            )
        finally:
            self._preparing -= 1

    def _queued(self) -> int:
        return self._preparing + self._scheduler.waiting
