"""The HTTP routes of the Open Inference Protocol."""

from __future__ import annotations

import hmac
import json
import logging
import time
from collections.abc import Mapping

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ipu_bridge import __version__
from ipu_bridge.errors import CompileError, Error, InputError, StoppedOnData
from ipu_bridge.serving.bodies import Bodies, has_unread_body
from ipu_bridge.serving.connections import ABANDONED
from ipu_bridge.serving.endpoint import VERSION, Endpoint
from ipu_bridge.serving.limits import ANSWERS_IN_MEMORY, Allowance, Limits, Rejection
from ipu_bridge.serving.metrics import Metrics
from ipu_bridge.serving.protocol import JSON_LENGTH_HEADER
from ipu_bridge.serving.responses import SLICE_BYTES, EarlyRefusal, LargeAnswer

_MORE_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_JSON_LENGTH = JSON_LENGTH_HEADER.encode()
_log = logging.getLogger("ipu_bridge")


def application(
    endpoints: Mapping[str, Endpoint], limits: Limits, metrics: Metrics, token: str | None
) -> Starlette:
    handlers = _Handlers(endpoints, limits, metrics, token)
    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    routes = [
        *(Route(f"{model}/infer", handlers.infer, methods=["POST"]) for model in models),
        *(Route(f"{model}/ready", handlers.model_ready) for model in models),
        *(Route(model, handlers.model_metadata) for model in models),
        *(Route(f"/v2/health/{state}", handlers.health) for state in ("live", "ready")),
        Route("/v2", handlers.server_metadata),
        Route("/metrics", handlers.metrics),
    ]
    refusals = dict.fromkeys((Error, HTTPException), handlers.refusal)
    return Starlette(routes=routes, exception_handlers=refusals)


def _status(error: Exception) -> int:
    if isinstance(error, Rejection):
        return error.status
    if isinstance(error, HTTPException):
        return error.status_code
    return 400 if isinstance(error, InputError | CompileError | StoppedOnData) else 500


class _Handlers:
    def __init__(
        self, endpoints: Mapping[str, Endpoint], limits: Limits, metrics: Metrics, token: str | None
    ) -> None:
        self._endpoints, self._metrics, self._bodies = endpoints, metrics, Bodies(limits)
        self._token = token and token.encode()
        self._successes = {
            name: (metrics.requests.labels(name, 200), metrics.seconds.labels(name))
            for name in endpoints
        }
        self._answers = Allowance(limits.max_answer_bytes * ANSWERS_IN_MEMORY)

    async def refusal(self, request: Request, error: Exception) -> Response:
        if (status := _status(error)) == 500:
            _log.error("%s", error)
        body = json.dumps({"error": str(error)}).encode()  # ASCII, whatever a client's text holds
        headers = {"content-type": "application/json", **_MORE_HEADERS.get(status, {})}
        if has_unread_body(request):
            return EarlyRefusal(body, status, headers)
        return Response(body, status, headers)

    def _authorize(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if not (
                hmac.compare_digest(given.encode("latin-1"), self._token)
                and scheme.lower() == "bearer"
            ):
                raise Rejection(401, "The request needs the server's bearer token.")

    def _endpoint(self, request: Request) -> Endpoint:
        self._authorize(request)
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in self._endpoints or version != VERSION:
            raise Rejection(
                404, f"No model {name!r} of version {version!r}; there are {list(self._endpoints)}."
            )
        return self._endpoints[name]

    async def infer(self, request: Request) -> Response:
        endpoint, start = self._endpoint(request), time.perf_counter()
        scope, body = request.scope, b""
        given = dict(scope["headers"])
        length = given[_JSON_LENGTH].decode("latin-1") if _JSON_LENGTH in given else None
        try:
            body = await self._bodies.read(request, given)
            answer, headers = await endpoint.infer(
                body, length, self._answers, lambda: ABANDONED in scope
            )
        except Exception as error:
            self._metrics.requests.labels(endpoint.name, _status(error)).inc()
            raise
        finally:
            self._bodies.release(body)
        successes, seconds = self._successes[endpoint.name]
        successes.inc()
        seconds.observe(time.perf_counter() - start)
        if len(answer) > SLICE_BYTES:
            return LargeAnswer(answer, headers, self._answers)
        return Response(answer, headers=headers)

    async def health(self, request: Request) -> Response:
        """Open to all, for probes. The server listens only once its models are loaded."""
        ready = all(endpoint.is_ready for endpoint in self._endpoints.values())
        passes = ready or request.url.path.endswith("/live")
        return JSONResponse({"live": True, "ready": ready}, 200 if passes else 503)

    async def model_ready(self, request: Request) -> Response:
        endpoint = self._endpoint(request)
        status = 200 if endpoint.is_ready else 503
        return JSONResponse({"name": endpoint.name, "ready": endpoint.is_ready}, status)

    async def model_metadata(self, request: Request) -> Response:
        return JSONResponse(self._endpoint(request).metadata())

    async def server_metadata(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse(
            {"name": "ipu_bridge", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
