"""From a request in words to texts for a batch, and from their tokens back to words."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.generation.batch import Text
from ipu_bridge.generation.engine import Engine
from ipu_bridge.generation.stops import StopFilter
from ipu_bridge.generation.tokenizer import TextStream, Tokenizer

# Text has about four. A prompt with more than this for each position is not even tokenized.
MOST_CHARACTERS_PER_TOKEN = 64


class TooLong(InputError):
    """A prompt and its new tokens do not fit the generator's max_length."""


class Chat(NamedTuple):
    messages: Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class TextRequest:
    prompts: Sequence[str | list[int] | Chat]
    texts_per_prompt: int = 1
    max_new_tokens: int | None = None
    default_new_tokens: int | None = None  # the most without max_new_tokens; else all that fit
    settings: Mapping[str, Any] = field(default_factory=dict)  # by transformers' names
    stops: Sequence[str] = ()
    seed: int | None = None


class Piece(NamedTuple):
    """What one token adds to one of a request's texts. That may be nothing yet."""

    number: int  # of the text
    text: str
    finish_reason: str | None  # "stop" or "length", with the last


class Completion:
    """One text of a request."""

    def __init__(self, number: int, text: Text, stream: TextStream, stops: Sequence[str]) -> None:
        self.text, self._number = text, number
        self._stream, self._stops = stream, StopFilter(stops)

    def newest_piece(self) -> Piece:
        """Call it once for each new token. The token that ends a text is not shown."""
        reason = self.text.finish_reason
        decoded = "" if reason == "stop" else self._stream.add(self.text.tokens[-1])
        shown = self._stops.add(decoded + self._stream.finish() if reason else decoded)
        if self._stops.has_stopped:
            return Piece(self._number, shown, "stop")
        return Piece(self._number, shown + self._stops.finish() if reason else shown, reason)


class Prepared(NamedTuple):
    completions: list[Completion]  # those of one prompt are together
    prompt_tokens: int  # each prompt counts once


def prepare(request: TextRequest, engine: Engine, tokenizer: Tokenizer) -> Prepared:
    """All that is wrong with a request is an `InputError` here. Any thread may call it."""
    try:
        return _prepare(request, engine, tokenizer)
    except OptionError as error:
        raise InputError(str(error)) from None


def _prepare(request: TextRequest, engine: Engine, tokenizer: Tokenizer) -> Prepared:
    seed = secrets.randbits(64) if request.seed is None else request.seed
    completions: list[Completion] = []
    prompt_tokens = 0
    for given in request.prompts:
        tokens = _tokens(given, tokenizer, engine.compiled.sizes.max_length)
        prompt_tokens += len(tokens)
        new_tokens = _new_tokens(request, len(tokens), engine)
        settings = engine.settings({**request.settings, "max_new_tokens": new_tokens})
        tensors = {"input_ids": tokens, "attention_mask": [1] * len(tokens)}
        (prompt,) = engine.prompts(tensors, settings)
        is_continued = not (isinstance(given, Chat) or engine.compiled.has_encoder)
        for _ in range(request.texts_per_prompt):
            number = len(completions)
            text = engine.text(prompt, settings, (seed, number))
            stream = tokenizer.stream(tokens if is_continued else ())
            completions.append(Completion(number, text, stream, request.stops))
    return Prepared(completions, prompt_tokens)


def _tokens(prompt: str | list[int] | Chat, tokenizer: Tokenizer, max_length: int) -> list[int]:
    if isinstance(prompt, Chat):
        parts = (text for message in prompt.messages for text in message.values())
        _check_characters(sum(map(len, parts)), max_length)
        tokens = tokenizer.encode_chat(prompt.messages)
    elif isinstance(prompt, str):
        _check_characters(len(prompt), max_length)
        tokens = tokenizer.encode(prompt)
    else:
        tokens = prompt
    if not tokens:
        raise InputError("The prompt is empty.")
    return tokens


def _check_characters(characters: int, max_length: int) -> None:
    if characters > max_length * MOST_CHARACTERS_PER_TOKEN:
        raise TooLong(
            f"The prompt has {characters:,} characters, but the model's maximum context length is "
            f"{max_length:,} tokens. Shorten it."
        )


def _new_tokens(request: TextRequest, prompt_length: int, engine: Engine) -> int:
    compiled = engine.compiled
    max_length = compiled.sizes.max_length
    room = max_length - (1 if compiled.has_encoder else prompt_length)
    fault = (
        f"The model's maximum context length is {max_length:,} tokens, and the prompt has "
        f"{prompt_length:,}"
    )
    if room < 1 or prompt_length > max_length:
        raise TooLong(f"{fault}. Shorten it.")
    if request.max_new_tokens is None:
        defaults = (request.default_new_tokens, compiled.generation_config.get("max_new_tokens"))
        return min(filter(None, (room, *defaults)))
    if request.max_new_tokens > room:
        raise TooLong(f"{fault}. Ask for at most {room:,} new ones, or shorten it.")
    return request.max_new_tokens
