"""A model's chat template, which turns messages into the prompt that it was trained on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ipu_bridge.errors import FileError, InputError

_MESSAGE_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatTemplate:
    """A template is a stranger's code, so it runs in Jinja's sandbox, and sees only JSON's types.

    Its names, filters and white space are those that transformers gives it.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        try:
            self._template = environment.from_string(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise FileError(f"The tokenizer's chat template is not valid: {error}.") from error

    def render(self, messages: Any, variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next message."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError(f"messages must be a list of one or more, such as {_MESSAGE_EXAMPLE}.")
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        given["messages"] = [_message(index, message) for index, message in enumerate(messages)]
        try:
            plain = json.loads(json.dumps(given))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"A chat template takes only what JSON can hold: {error}.") from None
        try:
            return self._template.render(plain)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # whatever Python raises for the template's expressions
            raise InputError(f"The chat template failed on these messages: {error}.") from error


def _message(index: int, given: Any) -> dict[str, Any]:
    """Clients of OpenAI's API send nulls, and text in parts. Templates expect neither."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"Message {index} must be a dict with a role, as {_MESSAGE_EXAMPLE}.")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list) and all(map(is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and "tool_calls" in message):
        raise InputError(f"The content of message {index} must be text, or a list of text parts.")
    return message


def is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


def _refuse(reason: Any) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {str(reason).rstrip('.')}.")


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)
