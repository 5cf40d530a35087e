"""Text to tokens and back, from a tokenizer's files. Nothing here needs torch or transformers."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import Error, FileError, InputError, OptionError
from ipu_bridge.generation.chat import ChatTemplate

_VOCABULARY, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_MOST_CONTEXT_TOKENS = 16


class Tokenizer:
    """A generator's tokenizer. It gives the same ids as transformers', and threads may share it."""

    def __init__(self, files: Mapping[str, bytes], pads_on_left: bool = True) -> None:
        self._pads_on_left = pads_on_left
        self._backend = _backend(files)
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token for token, record in added.items() if record.special}
        try:
            config = json.loads(files.get(_CONFIG, b"{}"))
            self._special_tokens = _special_tokens(config)
            self._template_source = files.get(_TEMPLATE, b"").decode()
        except (ValueError, AttributeError, RecursionError) as error:
            raise FileError(f"The tokenizer's settings are damaged: {error}.") from error
        self._backend.encode_special_tokens = bool(config.get("split_special_tokens"))

    def __call__(self, texts: str | Sequence[str]) -> dict[str, Array]:
        """The `input_ids` and `attention_mask` that `generate` takes, padded to the longest."""
        is_batch = isinstance(texts, Sequence) and not isinstance(texts, str | bytes)
        rows = [self.encode(text) for text in (texts if is_batch else [texts])]  # type: ignore[arg-type]
        width = max(map(len, rows), default=0)
        ids, mask = np.full((len(rows), width), self._pad_id), np.zeros((len(rows), width), int)
        for index, row in enumerate(rows):
            place = slice(width - len(row), None) if self._pads_on_left else slice(len(row))
            ids[index, place], mask[index, place] = row, 1
        return {"input_ids": ids, "attention_mask": mask}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"Expected text to encode; got {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}.") from None
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of one row of tokens."""
        return self._backend.decode(_ids(tokens), skip_special_tokens=skip_special_tokens)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_source)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt for the assistant's next message. Keywords, as `tools`, go to the template."""
        return self.encode(self._template.render(messages, variables), add_special_tokens=False)

    def stream(self, prompt: Iterable[int] = ()) -> TextStream:
        """Decodes tokens one at a time. After a `prompt`, the first keeps its leading space."""
        return TextStream(self, _ids(prompt))

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the spare rows of a model's embedding."""
        return token not in self._special_ids and self._backend.id_to_token(token) is not None

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self.has_chat_template:
            raise OptionError("This model has no chat template. Give it a plain prompt.")
        return ChatTemplate(self._template_source, self._special_tokens)

    @property
    def _pad_id(self) -> int:
        names = self._special_tokens
        return self._backend.token_to_id(names.get("pad_token", names.get("eos_token", ""))) or 0


class TextStream:
    """Turns tokens into pieces of text, which join up to the whole. Special tokens give none.

    A character may span tokens, and a tokenizer may drop the space that begins a text. So new
    tokens are decoded after the last piece's, and held back until they end a character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        shown = list(filter(tokenizer.has_text, prompt))[-_MOST_CONTEXT_TOKENS:]
        endings = (shown[start:] for start in reversed(range(len(shown))))
        self._context = next((x for x in endings if _INCOMPLETE not in tokenizer.decode(x)), [])

    def add(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        self._held += filter(self._tokenizer.has_text, _ids([token]))
        text = self._held_text()
        return "" if text.endswith(_INCOMPLETE) else self._release(text)

    def finish(self) -> str:
        """What was held back. A character that was cut short shows as U+FFFD."""
        return self._release(self._held_text())

    def _held_text(self) -> str:
        decode = self._tokenizer.decode
        before, whole = decode(self._context), decode(self._context + self._held)
        # With byte fallback, one bad byte spoils the whole run, and so the context too.
        return whole[len(before) :] if whole.startswith(before) else decode(self._held)

    def _release(self, text: str) -> str:
        if self._held:
            self._context, self._held = self._held, []
        return text


def _backend(files: Mapping[str, bytes]) -> Any:
    if not files:
        raise OptionError(
            "This generator has no tokenizer, so it takes only token ids. Make it with tokenizer=."
        )
    if _VOCABULARY not in files:
        raise OptionError(
            f"This generator's tokenizer has no {_VOCABULARY}, so only transformers can run it. "
            "Encode with transformers' AutoTokenizer, and give `generate` the token ids."
        )
    try:
        import tokenizers
    except ImportError as error:
        raise Error(f"Text needs a tokenizer ({error}). Install ipu-bridge[generate].") from None
    try:
        backend = tokenizers.Tokenizer.from_buffer(files[_VOCABULARY])
    except ValueError as error:
        raise FileError(
            f"The generator's {_VOCABULARY} is damaged, or needs a newer `tokenizers`: {error}."
        ) from error
    # The file keeps the settings of the last call before it was saved.
    backend.no_padding()
    backend.no_truncation()
    return backend


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """By the names that templates use, such as `bos_token`."""
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(group), dict):
            named |= config[group]
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _ids(tokens: Any) -> list[int]:
    try:
        ids = list(map(operator.index, tokens.tolist() if hasattr(tokens, "tolist") else tokens))
    except TypeError:
        ids = [-1]
    if not all(0 <= token < 2**32 for token in ids):
        raise InputError("Expected one row of token ids, which are whole numbers from 0.")
    return ids
