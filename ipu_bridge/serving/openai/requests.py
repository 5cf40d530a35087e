"""Read the JSON of a request for a completion or a chat."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from ipu_bridge.errors import InputError
from ipu_bridge.generation.chat import is_text_part
from ipu_bridge.generation.completions import Chat, TextRequest

MAX_TEXTS = 128  # of one request: its prompts times n
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
_DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API
_LARGEST = 2**31 - 1
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

# These say who asks, or how a request is stored or sped up. None changes the text.
_HARMLESS = frozenset(
    {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"}
)
# What is not supported, with the values that ask for nothing. So does null, for every field.
_NEUTRAL: Mapping[str, list[Any]] = {
    "frequency_penalty": [0, 0.0],
    "presence_penalty": [0, 0.0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}


class BadField(InputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Call(NamedTuple):
    request: TextRequest
    is_streamed: bool
    streams_usage: bool


class Fields:
    """Each field is taken once. What nobody takes is not supported."""

    def __init__(self, body: bytes) -> None:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise InputError("The body must be a JSON object.")
        self._left = {name: value for name, value in given.items() if value is not None}

    def take(self, name: str) -> Any:
        return self._left.pop(name, None)

    def whole(self, name: str, low: int, high: int = _LARGEST) -> int | None:
        value = self.take(name)
        if value is not None and not (type(value) is int and low <= value <= high):
            _refuse(name, f"a whole number from {low:,} to {high:,}", value)
        return value

    def number(self, name: str, high: float) -> float | None:
        value = self.take(name)
        if value is not None and not (type(value) in (int, float) and 0 <= value <= high):
            _refuse(name, f"a number from 0 to {high:g}", value)
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            neutral = _NEUTRAL.get(name, [])
            # By type too: a completion's logprobs=0 asks for something, and False == 0.
            if name in _HARMLESS or any(type(x) is type(value) and x == value for x in neutral):
                continue
            way_out = f", or send {json.dumps(neutral[0])}" if neutral else ""
            shown = name[:100]
            raise BadField(shown, f"The field {shown!r} is not supported. Leave it out{way_out}.")


def model_name(fields: Fields) -> str:
    if not isinstance(name := fields.take("model"), str):
        _refuse("model", "the name of a model in /v1/models", name)
    return name


def read_call(fields: Fields, is_chat: bool) -> Call:
    """All but the model's name."""
    prompts = [_chat(fields.take("messages"))] if is_chat else _prompts(fields.take("prompt"))
    seed = fields.whole("seed", -(2**63), 2**64 - 1)
    request = TextRequest(
        prompts,
        texts_per_prompt=fields.whole("n", 1, MAX_TEXTS // len(prompts)) or 1,
        max_new_tokens=_max_tokens(fields),
        default_new_tokens=None if is_chat else _DEFAULT_COMPLETION_TOKENS,
        settings=_settings(fields),
        stops=_stops(fields.take("stop")),
        seed=None if seed is None else seed % 2**64,
    )
    is_streamed = _flag("stream", fields.take("stream"))
    options = fields.take("stream_options") or {}
    if not isinstance(options, dict):
        _refuse("stream_options", "an object", options)
    fields.refuse_the_rest()
    streams_usage = _flag("stream_options.include_usage", options.get("include_usage"))
    return Call(request, is_streamed, streams_usage)


def _refuse(field: str, wanted: str, given: Any) -> NoReturn:
    found = "it is missing" if given is None else f"got {reprlib.repr(given)}"
    raise BadField(field, f"{field} must be {wanted}; {found}.")


def _flag(field: str, given: Any) -> bool:
    if given is not None and not isinstance(given, bool):
        _refuse(field, "true or false", given)
    return bool(given)


def _max_tokens(fields: Fields) -> int | None:
    older, newer = fields.whole("max_tokens", 1), fields.whole("max_completion_tokens", 1)
    if older and newer and older != newer:
        raise BadField("max_tokens", "max_tokens and max_completion_tokens differ. Send one.")
    return newer or older


def _settings(fields: Fields) -> dict[str, Any]:
    """By transformers' names. What is left out comes from the model's generation_config."""
    top_k = fields.whole("top_k", -1)
    sampling = {
        "temperature": fields.number("temperature", 2),
        "top_p": fields.number("top_p", 1),
        "top_k": 0 if top_k == -1 else top_k,  # other servers' way to turn it off
        "min_p": fields.number("min_p", 1),
    }
    settings = sampling | {
        "repetition_penalty": fields.number("repetition_penalty", 100),
        "num_beams": fields.whole("num_beams", 1, 1),  # for a model that asks for a beam search
    }
    if any(value is not None for value in sampling.values()):
        settings["do_sample"] = sampling["temperature"] != 0
    return {name: value for name, value in settings.items() if value is not None}


def _stops(given: Any) -> list[str]:
    stops = [] if given is None else given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS or not all(
        isinstance(stop, str) and len(stop) <= MAX_STOP_CHARACTERS for stop in stops
    ):
        _refuse("stop", f"up to {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters", given)
    return [stop for stop in stops if stop]


def _prompts(given: Any) -> list[Any]:
    prompts = [given] if _is_prompt(given) else given
    if (
        not isinstance(prompts, list)
        or len(prompts) > MAX_TEXTS
        or not all(map(_is_prompt, prompts))
    ):
        _refuse("prompt", f"a string, a list of token ids, or up to {MAX_TEXTS} of those", given)
    return prompts


def _is_prompt(given: Any) -> bool:
    if isinstance(given, list):
        return all(type(token) is int and 0 <= token <= _LARGEST for token in given)
    return isinstance(given, str)


def _chat(given: Any) -> Chat:
    if not isinstance(given, list) or not given:
        _refuse("messages", "a list of one or more messages", given)
    return Chat([_message(f"messages[{index}]", each) for index, each in enumerate(given)])


def _message(field: str, given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        _refuse(field, "an object with a role and content", given)
    if not isinstance(role := given.get("role"), str) or role not in _ROLES:
        _refuse(f"{field}.role", f"one of {', '.join(_ROLES)}", role)
    for part in ("tool_calls", "function_call", "audio"):
        if given.get(part):
            raise BadField(f"{field}.{part}", f"{field}.{part} is not supported. Send only text.")
    message = {"role": _ROLES[role], "content": _content(f"{field}.content", given.get("content"))}
    if (name := given.get("name")) is not None:
        if not isinstance(name, str):
            _refuse(f"{field}.name", "a string", name)
        message["name"] = name
    return message


def _content(field: str, given: Any) -> str:
    if isinstance(given, list) and all(map(is_text_part, given)):
        return "".join(part["text"] for part in given)
    if not isinstance(given, str):
        _refuse(field, "a string, or a list of text parts", given)
    return given
