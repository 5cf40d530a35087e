"""The routes under /v1."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import Awaitable, Callable, Iterable

from aiohttp import web

from ipu_bridge.errors import Error, InputError
from ipu_bridge.generation.completions import MOST_CHARACTERS_PER_TOKEN, Piece
from ipu_bridge.serving.http.bodies import read_body
from ipu_bridge.serving.limits import Rejection
from ipu_bridge.serving.openai import answers
from ipu_bridge.serving.openai.answers import Answer, Json
from ipu_bridge.serving.openai.requests import Fields, model_name, read_call
from ipu_bridge.serving.service import Service, status_of
from ipu_bridge.serving.text_endpoint import Reply, TextEndpoint

_SPARE_BODY_BYTES = 2**20  # beyond the longest prompt
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would gather the events
}
_log = logging.getLogger("ipu_bridge")
_Handler = Callable[[Service, web.Request], Awaitable[web.StreamResponse]]


def routes(service: Service) -> list[web.RouteDef]:
    def guarded(handler: _Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                service.authorize(request.headers.get("Authorization", ""))
                return await handler(service, request)
            except Error as error:
                return web.json_response(answers.failure(error), status=status_of(error))

        return handle

    return [
        web.get("/v1/models", guarded(_models)),
        web.get("/v1/models/{name:.+}", guarded(_model)),
        web.post("/v1/completions", guarded(functools.partial(_complete, is_chat=False))),
        web.post("/v1/chat/completions", guarded(functools.partial(_complete, is_chat=True))),
        web.route("*", "/v1/{other:.*}", guarded(_unsupported)),
    ]


async def _unsupported(_: Service, request: web.Request) -> web.StreamResponse:
    """OpenAI's clients show a refusal's text only if it has their shape."""
    message = (
        f"{request.method} {request.path[:200]} is not served. "
        "POST to /v1/chat/completions or /v1/completions."
    )
    return web.json_response(answers.failure(InputError(message)), status=404)


async def _models(service: Service, _: web.Request) -> web.StreamResponse:
    listed = [answers.model(endpoint) for endpoint in service.generators.values()]
    return web.json_response({"object": "list", "data": listed})


async def _model(service: Service, request: web.Request) -> web.StreamResponse:
    return web.json_response(answers.model(_generator(service, request.match_info["name"])))


def _generator(service: Service, name: str) -> TextEndpoint:
    if name not in service.generators:
        raise Rejection(404, f"No generator {name[:200]!r}; there are {list(service.generators)}.")
    return service.generators[name]


async def _complete(service: Service, request: web.Request, is_chat: bool) -> web.StreamResponse:
    async with read_body(request, service) as body:
        _check_size(len(body), service)
        fields = Fields(body)
    endpoint = _generator(service, model_name(fields))
    stream = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        with service.counting(endpoint.name):
            call = read_call(fields, is_chat)
            answer = Answer(endpoint.name, is_chat, call.streams_usage)
            async with endpoint.generating(call.request) as reply:
                if not call.is_streamed:
                    return web.json_response(answer.whole(await _whole_texts(reply), reply))
                await _stream(request, stream, answer, reply)
    except Exception as error:
        if not stream.prepared:
            raise
        if not isinstance(error, Error):
            _log.exception("A stream failed.")
        with contextlib.suppress(ConnectionError):  # the status has gone out, so an event tells
            await _send(stream, [answers.failure(error)])
    return stream


def _check_size(size: int, service: Service) -> None:
    """Parsing JSON holds up every thread, so a body that no prompt could need is not parsed."""
    longest = max((x.generator.max_length for x in service.generators.values()), default=0)
    if size > (limit := _SPARE_BODY_BYTES + longest * MOST_CHARACTERS_PER_TOKEN):
        raise Rejection(413, f"The body has {size:,} bytes; the limit for text is {limit:,}.")


async def _whole_texts(reply: Reply) -> list[Piece]:
    texts: list[list[Piece]] = [[] for _ in range(reply.texts)]
    async for piece in reply.pieces():
        texts[piece.number].append(piece)
    return [pieces[-1]._replace(text="".join(x.text for x in pieces)) for pieces in texts]


async def _stream(
    request: web.Request, stream: web.StreamResponse, answer: Answer, reply: Reply
) -> None:
    try:
        await stream.prepare(request)
        await _send(stream, answer.first_chunks(reply))
        async for piece in reply.pieces():
            if piece.text or piece.finish_reason:
                await _send(stream, [answer.chunk(piece)])
        await _send(stream, answer.last_chunks(reply))
        await stream.write(b"data: [DONE]\n\n")
    except ConnectionError:  # a write can see that the client has gone before the server does
        raise Rejection(499, "The client has gone.") from None


async def _send(stream: web.StreamResponse, chunks: Iterable[Json]) -> None:
    for chunk in chunks:
        await stream.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await asyncio.sleep(0)  # a write need not yield, and a backlog must not hold up the loop
