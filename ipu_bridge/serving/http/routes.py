"""The HTTP routes of the Open Inference Protocol."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import prometheus_client
from aiohttp import web

from ipu_bridge.serving.coding import LARGE_BYTES
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.http import inferring, messages
from ipu_bridge.serving.http.bodies import read_body
from ipu_bridge.serving.inference import descriptions
from ipu_bridge.serving.limits import Rejection
from ipu_bridge.serving.service import VERSION, Service

_SLICE_BYTES = 2**20


def routes(service: Service) -> list[web.RouteDef]:
    handlers = _Handlers(service)
    # By default, aiohttp would not match a name that has braces.
    models = ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version}")
    return [
        *(web.post(f"{model}/infer", handlers.infer) for model in models),
        *(web.get(f"{model}/ready", handlers.model_ready) for model in models),
        *(web.get(f"{model}/config", handlers.model_config) for model in models),
        *(web.get(model, handlers.model_metadata) for model in models),
        *(web.get(f"/v2/health/{state}", handlers.health) for state in ("live", "ready")),
        web.post("/v2/repository/index", handlers.repository_index),
        web.get("/v2", handlers.server_metadata),
        web.get("/metrics", handlers.metrics),
    ]


class _Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def infer(self, request: web.Request) -> web.StreamResponse:
        endpoint = self._endpoint(request)
        with self._service.counting(endpoint.name):
            answer, headers = await self._answer(request, endpoint)
        if len(answer) <= _SLICE_BYTES:
            return web.Response(body=answer, headers=headers)
        return await self._send_in_slices(request, answer, headers)

    async def health(self, request: web.Request) -> web.Response:
        """Open to all, for probes. The server listens only once its models are loaded."""
        ready = self._service.is_ready
        status = 200 if ready or request.path.endswith("/live") else 503
        return web.json_response({"live": True, "ready": ready}, status=status)

    async def model_ready(self, request: web.Request) -> web.Response:
        endpoint = self._endpoint(request)
        status = 200 if endpoint.is_ready else 503
        return web.json_response({"name": endpoint.name, "ready": endpoint.is_ready}, status=status)

    async def model_metadata(self, request: web.Request) -> web.Response:
        return web.json_response(descriptions.model_metadata(self._endpoint(request)))

    async def model_config(self, request: web.Request) -> web.Response:
        return web.json_response(descriptions.model_config(self._endpoint(request)))

    async def repository_index(self, request: web.Request) -> web.Response:
        self._authorize(request)
        async with read_body(request, self._service) as body:
            if len(body) > LARGE_BYTES:
                raise Rejection(413, 'The body is too large; it can only say {"ready": true}.')
            only_ready = bool(messages.json_object(body or b"{}").get("ready"))
        endpoints = self._service.endpoints.values()
        return web.json_response(descriptions.repository_index(endpoints, only_ready))

    async def server_metadata(self, request: web.Request) -> web.Response:
        self._authorize(request)
        return web.json_response(descriptions.server_metadata())

    async def metrics(self, request: web.Request) -> web.Response:
        self._authorize(request)
        text = prometheus_client.generate_latest(self._service.metrics.registry)
        headers = {"content-type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=text, headers=headers)

    def _authorize(self, request: web.Request) -> None:
        self._service.authorize(request.headers.get("authorization", ""))

    def _endpoint(self, request: web.Request) -> Endpoint:
        self._authorize(request)
        path = request.match_info
        return self._service.endpoint(path["name"], path.get("version", VERSION))

    async def _answer(
        self, request: web.Request, endpoint: Endpoint
    ) -> tuple[bytes, dict[str, str]]:
        """Apart from the sending, so that a client that does not read holds only its answer."""
        json_length = request.headers.get(messages.JSON_LENGTH_HEADER)
        async with read_body(request, self._service) as body:
            return await inferring.answer(self._service, endpoint, body, json_length)

    async def _send_in_slices(
        self, request: web.Request, answer: bytes, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        """As fast as the client reads, and counted against the server's memory until then."""
        response = web.StreamResponse(headers=headers)
        response.content_length = len(answer)
        self._service.answers.held += len(answer)
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                for start in range(0, len(answer), _SLICE_BYTES):
                    await response.write(answer[start : start + _SLICE_BYTES])
        finally:
            self._service.answers.held -= len(answer)
        return response
