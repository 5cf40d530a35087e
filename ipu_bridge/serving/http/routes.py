"""The HTTP routes of the Open Inference Protocol."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import prometheus_client
from aiohttp import web

from ipu_bridge import __version__
from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import InputError
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.http import messages
from ipu_bridge.serving.http.bodies import read_body
from ipu_bridge.serving.limits import JSON_VALUE_BYTES, Rejection
from ipu_bridge.serving.service import VERSION, Service

_LARGE_BYTES = 2**18  # above this, coding a message leaves the event loop
_SLICE_BYTES = 2**20
_MAX_ID_LENGTH = 4096
# One thread, so that only one large message at a time is held as Python objects.
_CODER = ThreadPoolExecutor(1)
_T = TypeVar("_T")


def routes(service: Service) -> list[web.RouteDef]:
    handlers = _Handlers(service)
    # By default, aiohttp would not match a name that has braces.
    models = ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version}")
    return [
        *(web.post(f"{model}/infer", handlers.infer) for model in models),
        *(web.get(f"{model}/ready", handlers.model_ready) for model in models),
        *(web.get(model, handlers.model_metadata) for model in models),
        *(web.get(f"/v2/health/{state}", handlers.health) for state in ("live", "ready")),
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
        endpoint = self._endpoint(request)
        return web.json_response(
            {
                "name": endpoint.name,
                "versions": [VERSION],
                "platform": f"ipu_bridge_{endpoint.model.device.kind}",
                "inputs": list(map(messages.describe, endpoint.inputs.values())),
                "outputs": list(map(messages.describe, endpoint.outputs.values())),
                # For our own client: names of dimensions, and ranks that are not known.
                "ipu_bridge": {
                    "signature": endpoint.model.signature.to_json(),
                    "outputs_are_exact": endpoint.outputs_are_exact,
                    "batch_size": endpoint.batching.batch_size,
                    "batches_per_step": endpoint.batching.micro_batches,
                },
            }
        )

    async def server_metadata(self, request: web.Request) -> web.Response:
        self._authorize(request)
        return web.json_response(
            {"name": "ipu_bridge", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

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
        service, json_length = self._service, request.headers.get(messages.JSON_LENGTH_HEADER)
        async with read_body(request, service) as body:
            inputs, is_binary, fields = await _coded(
                len(body), self._decoded, endpoint, body, json_length
            )
            results = await endpoint.infer(inputs, service.answers)
            wanted = {name: results[name] for name in is_binary}
            binary = {name for name, flag in is_binary.items() if flag}
            size = sum(
                x.nbytes if name in binary else x.size * JSON_VALUE_BYTES
                for name, x in wanted.items()
            )
            service.limits.check_answer(size, f"The outputs {list(wanted)}")
            with service.answers.holding(sum(x.nbytes for x in results.values())):
                return await _coded(size, messages.pack, fields, "outputs", wanted, binary)

    def _decoded(
        self, endpoint: Endpoint, body: bytes, json_length: str | None
    ) -> tuple[dict[str, Array], dict[str, bool], dict[str, str]]:
        """The inputs, the outputs wanted, and the answer's other fields."""
        most = self._service.limits.max_body_bytes // 8  # no dtype makes the tensors any larger
        if len(body) > _LARGE_BYTES and messages.json_weight(body, json_length) > most:
            raise Rejection(
                413,
                f"The JSON has over {most:,} values and lists. Send the inputs "
                f"{list(endpoint.inputs)} as binary data.",
            )
        message, inputs = messages.unpack(body, json_length, "inputs", endpoint.inputs)
        fields = {"model_name": endpoint.name, "model_version": VERSION}
        if (given := message.get("id")) is not None:
            if not isinstance(given, str) or len(given) > _MAX_ID_LENGTH:
                raise InputError(f'"id" must be a string of at most {_MAX_ID_LENGTH} characters.')
            fields["id"] = given
        return inputs, _wanted(endpoint, message), fields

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


def _wanted(endpoint: Endpoint, message: Mapping[str, Any]) -> dict[str, bool]:
    """The outputs asked for, and whether each in binary."""
    where = "The request"
    try:
        binary = bool(messages.parameters(message).get("binary_data_output"))
        wanted = {}
        for entry in messages.objects(message.get("outputs") or [], "outputs"):
            where = f"The output {entry['name'][:200]!r}"
            settings = messages.parameters(entry)
            if entry["name"] not in endpoint.outputs:
                raise InputError(f"is unknown; the model has {list(endpoint.outputs)}")
            if unknown := [
                key for key, value in settings.items() if value and key != "binary_data"
            ]:
                raise InputError(f"has the parameter {unknown[0][:200]!r}, which is not supported")
            wanted[entry["name"]] = bool(settings.get("binary_data", binary))
    except InputError as error:
        raise InputError(f"{where} {str(error).rstrip('.')}.") from None
    return wanted or dict.fromkeys(endpoint.outputs, binary)


async def _coded(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    if size <= _LARGE_BYTES:
        return function(*arguments)
    # The collector would walk the lists again and again as they are made.
    coding = rare_collections()(function)
    return await asyncio.get_running_loop().run_in_executor(_CODER, coding, *arguments)
