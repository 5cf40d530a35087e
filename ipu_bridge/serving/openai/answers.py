"""The JSON objects that OpenAI's clients expect."""

from __future__ import annotations

import time
import uuid
from typing import Any

from ipu_bridge.errors import Error
from ipu_bridge.generation.completions import Piece, TooLong
from ipu_bridge.serving.openai.requests import BadField
from ipu_bridge.serving.service import status_of
from ipu_bridge.serving.text_endpoint import Reply, TextEndpoint

Json = dict[str, Any]
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class Answer:
    """The objects for one request, which share an id."""

    def __init__(self, model: str, is_chat: bool, streams_usage: bool) -> None:
        self._is_chat, self._streams_usage = is_chat, streams_usage
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, texts: list[Piece], reply: Reply) -> Json:
        """Each of `texts` is all of one."""
        choices = [
            _choice(x, message={"role": "assistant", "content": x.text, "refusal": None})
            if self._is_chat
            else _choice(x, text=x.text)
            for x in texts
        ]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": _usage(reply)}

    def first_chunks(self, reply: Reply) -> list[Json]:
        if not self._is_chat:
            return []
        delta = {"role": "assistant", "content": ""}
        empty = (Piece(number, "", None) for number in range(reply.texts))
        return [self._chunk([_choice(piece, delta=delta)]) for piece in empty]

    def chunk(self, piece: Piece) -> Json:
        if not self._is_chat:
            return self._chunk([_choice(piece, text=piece.text)])
        return self._chunk([_choice(piece, delta={"content": piece.text} if piece.text else {})])

    def last_chunks(self, reply: Reply) -> list[Json]:
        return [self._chunk([]) | {"usage": _usage(reply)}] if self._streams_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = {**self._head, "object": kind, "choices": choices}
        return chunk | {"usage": None} if self._streams_usage else chunk


def model(endpoint: TextEndpoint) -> Json:
    return {
        "id": endpoint.name,
        "object": "model",
        "created": endpoint.loaded_at,
        "owned_by": "ipu_bridge",
        "max_model_len": endpoint.generator.max_length,
    }


def failure(error: Exception) -> Json:
    """Only our own errors are written for a client to read."""
    status = status_of(error)
    fields = {
        "message": str(error) if isinstance(error, Error) else "The server failed. See its log.",
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": error.field if isinstance(error, BadField) else None,
        "code": "context_length_exceeded" if isinstance(error, TooLong) else _CODES.get(status),
    }
    return {"error": fields}


def _choice(piece: Piece, **content: Any) -> Json:
    return {
        "index": piece.number,
        **content,
        "logprobs": None,
        "finish_reason": piece.finish_reason,
    }


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.new_tokens,
        "total_tokens": reply.prompt_tokens + reply.new_tokens,
    }
