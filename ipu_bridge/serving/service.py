"""What all protocols share: the models, the token, the memory for messages, and the counts."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ipu_bridge.errors import CompileError, InputError, StoppedOnData
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.limits import (
    ANSWERS_IN_MEMORY,
    BODIES_IN_MEMORY,
    Allowance,
    Limits,
    Rejection,
)
from ipu_bridge.serving.metrics import Metrics

if TYPE_CHECKING:
    from ipu_bridge.serving.text_endpoint import TextEndpoint

VERSION = "1"  # the only one of every model
_log = logging.getLogger("ipu_bridge")


class Service:
    """Only the event loop's thread uses it."""

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        generators: Mapping[str, TextEndpoint],
        limits: Limits,
        metrics: Metrics,
        token: str | None,
    ) -> None:
        self.endpoints, self.generators = endpoints, generators
        self.limits, self.metrics, self._token = limits, metrics, token
        self.bodies = Allowance(limits.max_body_bytes * BODIES_IN_MEMORY)
        self.answers = Allowance(limits.max_answer_bytes * ANSWERS_IN_MEMORY)

    @property
    def is_ready(self) -> bool:
        tensors_are_ready = all(x.is_ready for x in self.endpoints.values())
        return tensors_are_ready and all(x.is_ready for x in self.generators.values())

    def authorize(self, authorization: str) -> None:
        """It takes the header's value, which is empty if there is none."""
        scheme, _, given = authorization.partition(" ")
        if self._token and not (
            given.isascii()
            and hmac.compare_digest(given, self._token)
            and scheme.lower() == "bearer"
        ):
            raise Rejection(401, "The request needs the server's bearer token.")

    def endpoint(self, name: str, version: str = VERSION) -> Endpoint:
        if name in self.generators:
            raise Rejection(404, f"{name!r} is a generator. Call it by OpenAI's API, under /v1.")
        if name not in self.endpoints or version != VERSION:
            raise Rejection(
                404,
                f"No model {name[:200]!r} of version {version[:200]!r}; "
                f"there are {list(self.endpoints)}.",
            )
        return self.endpoints[name]

    @contextlib.contextmanager
    def counting(self, model: str) -> Iterator[None]:
        """Count one request to a model that exists, by its outcome."""
        start = time.perf_counter()
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            if (status := status_of(error)) == 500:
                _log.error("%s", error)
            self.metrics.requests.labels(model, status).inc()
            raise
        self.metrics.requests.labels(model, 200).inc()
        self.metrics.seconds.labels(model).observe(time.perf_counter() - start)


def status_of(error: BaseException) -> int:
    """In HTTP's numbers, which other protocols translate. 499 means that the client has gone."""
    if isinstance(error, Rejection):
        return error.status
    if isinstance(error, asyncio.CancelledError):
        return 499
    return 400 if isinstance(error, InputError | CompileError | StoppedOnData) else 500
