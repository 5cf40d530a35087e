"""The methods of the protocol's gRPC service."""

from __future__ import annotations

import functools
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import Error
from ipu_bridge.serving.coding import coded
from ipu_bridge.serving.endpoint import Endpoint
from ipu_bridge.serving.grpc import messages
from ipu_bridge.serving.grpc.calls import Calls, Context
from ipu_bridge.serving.grpc.parsing import parse
from ipu_bridge.serving.grpc.schema import CLASSES, SERVICE
from ipu_bridge.serving.grpc.statuses import CODES, STATUS_TRAILER
from ipu_bridge.serving.inference import descriptions, outputs
from ipu_bridge.serving.inference.parameters import check_parameters, checked_id
from ipu_bridge.serving.inference.tensors import about
from ipu_bridge.serving.limits import Rejection
from ipu_bridge.serving.service import VERSION, Service, status_of

_MAX_DETAIL_BYTES = 2000  # clients drop trailers over 8 KiB, and a byte may be sent as three
_MAX_ANSWER_BYTES = 2**31 - 2**20  # protobuf's limit, less room for names and shapes


def handler(service: Service, calls: Calls) -> grpc.GenericRpcHandler:
    """Every method is declared as a stream, which is the same on the wire.

    gRPC would otherwise read the request before we could check the token or start a clock.
    """
    methods = _Methods(service, calls)
    questions = {
        "ServerMetadata": lambda _: descriptions.server_metadata(),
        "ModelReady": methods.model_ready,
        "ModelMetadata": methods.model_metadata,
        "ModelConfig": methods.model_config,
        "RepositoryIndex": methods.repository_index,
    }
    by_name: dict[str, Callable[[Context], Awaitable[None]]] = {
        "ServerLive": methods.live,
        "ServerReady": methods.ready,
        "ModelInfer": methods.infer,
        "ModelStreamInfer": methods.stream_infer,
        **{name: functools.partial(methods.reply, name, how) for name, how in questions.items()},
    }
    return grpc.method_handlers_generic_handler(
        SERVICE, {name: _refusing(calls, method) for name, method in by_name.items()}
    )


def _refusing(
    calls: Calls, method: Callable[[Context], Awaitable[None]]
) -> grpc.RpcMethodHandler[bytes, bytes]:
    async def handle(_: object, context: Context) -> None:
        try:
            calls.admit()
            await method(context)
            return
        except Error as error:
            status, text = status_of(error), str(error).encode(errors="replace")
        await context.abort(
            CODES.get(status, grpc.StatusCode.UNKNOWN),
            text[:_MAX_DETAIL_BYTES].decode(errors="ignore"),
            ((STATUS_TRAILER, str(status)),),
        )

    return grpc.stream_stream_rpc_method_handler(handle)


class _Methods:
    def __init__(self, service: Service, calls: Calls) -> None:
        self._service, self._calls = service, calls

    async def live(self, context: Context) -> None:
        """Like `ready`, it is open to all, for probes, and so it reads nothing."""
        await context.write(_serialized("ServerLiveResponse", live=True))

    async def ready(self, context: Context) -> None:
        await context.write(_serialized("ServerReadyResponse", ready=self._service.is_ready))

    async def reply(
        self, method: str, fields_for: Callable[[Any], Mapping[str, Any]], context: Context
    ) -> None:
        self._authorize(context)
        request = self._parsed(f"{method}Request", await self._calls.read_request(context))
        await context.write(_serialized(f"{method}Response", **fields_for(request)))

    def model_ready(self, request: Any) -> dict[str, Any]:
        """A model that does not exist is not ready, as Triton's clients expect."""
        try:
            return {"ready": self._endpoint(request.name, request.version).is_ready}
        except Rejection:
            return {"ready": False}

    def model_metadata(self, request: Any) -> dict[str, Any]:
        fields = descriptions.model_metadata(self._endpoint(request.name, request.version))
        own = json.dumps(fields.pop("ipu_bridge"))
        return fields | {"properties": [{"key": "ipu_bridge", "value": own}]}

    def model_config(self, request: Any) -> dict[str, Any]:
        return {"config": descriptions.model_config(self._endpoint(request.name, request.version))}

    def repository_index(self, request: Any) -> dict[str, Any]:
        endpoints = self._service.endpoints.values()
        return {"models": descriptions.repository_index(endpoints, request.ready)}

    async def infer(self, context: Context) -> None:
        self._authorize(context)
        await self._calls.write(context, await self._answer(context))

    async def stream_infer(self, context: Context) -> None:
        """One request after another. A refusal is a message, and the stream goes on."""
        self._authorize(context)
        with self._calls.streams.holding(1):
            while answer := await self._next_answer(context):
                await self._calls.write(context, answer)
                del answer  # the stream may now be silent for long

    async def _answer(self, context: Context) -> bytes:
        """Apart from the writing, so that a client that does not read holds only its answer."""
        data = await self._calls.read_request(context)
        response = CLASSES["ModelInferResponse"]()
        await self._respond(data, response)
        return response.SerializeToString()

    async def _next_answer(self, context: Context) -> bytes | None:
        if (data := await self._calls.read_next(context)) is None:
            return None
        message = CLASSES["ModelStreamInferResponse"]()
        try:
            await self._respond(data, message.infer_response)
        except Error as error:
            message.error_message = str(error).encode(errors="replace")
        return message.SerializeToString()

    async def _respond(self, data: bytes, response: Any) -> None:
        """Fill in a ModelInferResponse."""
        service = self._service
        with self._calls.working(), service.bodies.holding(len(data)):
            request = await coded(len(data), self._parsed, "ModelInferRequest", data)
            response.id = checked_id(request.id)
            endpoint = self._endpoint(request.model_name, request.model_version)
            response.model_name, response.model_version = endpoint.name, VERSION
            with service.counting(endpoint.name):
                inputs, wanted = await coded(len(data), _decoded, endpoint, request)
                del request  # a copy of the tensors, which would wait in the queue too
                results = await endpoint.infer(inputs, service.answers)
                size = outputs.answer_bytes(endpoint, results, wanted)
                service.limits.check_answer(size, f"The outputs {list(wanted)}")
                if size > _MAX_ANSWER_BYTES:
                    raise Rejection(413, "The outputs pass gRPC's limit of 2 GiB. Send fewer rows.")
                computed = sum(x.nbytes for x in results.values())
                with service.answers.holding(computed):
                    work = max(size, computed)
                    await coded(work, _add_outputs, response, endpoint, results, wanted)

    def _parsed(self, kind: str, data: bytes) -> Any:
        return parse(kind, data, max_integers=self._service.limits.max_body_bytes // 8)

    def _authorize(self, context: Context) -> None:
        given = (x for key, x in context.invocation_metadata() or () if key == "authorization")
        self._service.authorize(str(next(given, "")))

    def _endpoint(self, name: str, version: str) -> Endpoint:
        return self._service.endpoint(name, version or VERSION)


def _serialized(kind: str, /, **fields: Any) -> bytes:
    return CLASSES[kind](**fields).SerializeToString()


def _decoded(endpoint: Endpoint, request: Any) -> tuple[dict[str, Array], outputs.Wanted]:
    with about("The request"):
        check_parameters(messages.parameters(request))
    entries = ((entry.name, messages.parameters(entry)) for entry in request.outputs)
    wanted = outputs.requested(endpoint, entries)
    return messages.read_tensors(request, "input", endpoint.inputs), wanted


def _add_outputs(
    response: Any, endpoint: Endpoint, results: Mapping[str, Array], wanted: outputs.Wanted
) -> None:
    messages.add_tensors(response, outputs.selected(endpoint, results, wanted))
