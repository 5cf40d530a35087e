"""Where Whisper's `generate` differs from that of other models, for recordings of one window."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ipu_bridge.base.checks import one_of
from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.generation.prompts import Prompt, encoder_inputs, given_beginnings, start_token
from ipu_bridge.generation.settings import Settings, config_entries, settings_for

_log = logging.getLogger("ipu_bridge")

# Building adds these to the model's generation_config, so that a saved generator has them.
LANGUAGE_CODES = "language_codes"  # by the language's name in English
POSITIONS = "max_target_positions"

_OWN_ARGUMENTS = ("language", "task", "is_multilingual", "forced_decoder_ids")
# Each with the value that asks for nothing.
_UNSUPPORTED: Mapping[str, Any] = {
    **dict.fromkeys(["return_timestamps", "return_token_timestamps", "return_segments"], False),
    **dict.fromkeys(["condition_on_prev_tokens", "force_unique_generate_call"], False),
    **dict.fromkeys(["compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"]),
    **dict.fromkeys(["prompt_ids", "monitor_progress"]),
}


@dataclass(frozen=True)
class SpeechSettings(Settings):
    config: Mapping[str, Any] = field(default_factory=dict)  # with the call's own arguments

    def total_length(self, prompt_length: int) -> int | None:
        """Here max_length does not count the prompt, and ends with the model's positions."""
        if self.max_length is None:
            return None
        positions: int = self.config[POSITIONS]
        return min(self.max_length + min(prompt_length, positions // 2 - 1), positions)


def speech_settings(
    arguments: Mapping[str, Any],
    model_config: Mapping[str, Any],
    vocabulary_size: int,
    generation_config: Any = None,
) -> SpeechSettings:
    """As `settings_for`. The argument `temperature` alone decides whether tokens are sampled."""
    common = dict(arguments)
    own = {name: common.pop(name, None) for name in (*_OWN_ARGUMENTS, *_UNSUPPORTED)}
    config = config_entries(model_config) | config_entries(generation_config) | config_entries(own)
    for name, neutral in _UNSUPPORTED.items():
        if config.get(name, neutral) is not neutral:
            way_out = f"pass {name}={neutral}"
            if neutral is None and own[name] is None:
                way_out = "remove it from the generation_config"
            raise OptionError(
                f"generate does not support {name}: it gives the text of one window, without "
                f"timestamps. To generate without it, {way_out}."
            )
    temperature = common.get("temperature")
    is_sampled = temperature is not None and temperature != 0
    if common.get("do_sample") and not is_sampled:
        _log.warning("do_sample has no effect on a speech model. Pass a temperature above 0.")
    common["do_sample"] = bool(is_sampled)
    settings = settings_for(common, model_config, vocabulary_size, generation_config)
    return SpeechSettings(**vars(settings), config=config)


def speech_prompts(
    tensors: Mapping[str, Any], settings: SpeechSettings, vocabulary_size: int
) -> list[Prompt]:
    """Each has the start, the language, the task and "no timestamps", if the model has those."""
    recordings, config = encoder_inputs(tensors, "input_features", vocabulary_size), settings.config
    languages = _language_tokens(config, len(recordings))
    after_start = _forced_tokens(config) or [None]
    if "decoder_input_ids" in tensors:
        return given_beginnings(tensors, recordings, vocabulary_size)
    start, ending = start_token(settings, vocabulary_size), _task_tokens(config)
    known = tuple(config.get("lang_to_id", {}).values())
    to_detect = known if languages is None and after_start[0] is None else ()
    prompts = []
    for row, recording in enumerate(recordings):
        language = languages[row] if languages else next(iter(to_detect), after_start[0])
        tokens = [t for t in (start, language, *after_start[1:], *ending) if t is not None]
        if config.get("no_timestamps_token_id") not in (None, tokens[-1]):
            tokens.append(config["no_timestamps_token_id"])
        if not all(isinstance(t, int) and 0 <= t < vocabulary_size for t in tokens):
            raise OptionError(
                f"The settings begin the text with {tokens}, but the model's tokens are 0 to "
                f"{vocabulary_size - 1:,}."
            )
        prompts.append(Prompt(tokens, [], recording, to_detect))
    return prompts


def transcripts(new_tokens: Sequence[Sequence[int]], settings: Settings) -> Array:
    """What Whisper's `generate` returns: neither the prompt nor the token that ends a text."""
    rows = [row[:-1] if row[-1] in settings.eos_token_id else row for row in new_tokens]
    width = max(map(len, rows))
    return np.array([[*r, *[settings.padding_token] * (width - len(r))] for r in rows], np.int64)


def _language_tokens(config: Mapping[str, Any], rows: int) -> list[int] | None:
    if (given := config.get("language")) is None:
        return None
    tokens = _choices(config, "language", "lang_to_id")
    languages = given if isinstance(given, list | tuple) else [given] * rows
    if len(languages) != rows:
        raise InputError(f"language names {len(languages)} languages, for {rows} recordings.")
    found = []
    for language in languages:
        name = str(language).lower()
        key = name if name in tokens else f"<|{config[LANGUAGE_CODES].get(name, name)}|>"
        if key not in tokens:
            codes = ", ".join(sorted(token.strip("<|>") for token in tokens))
            raise OptionError(f"The model does not know the language {language!r}. It has {codes}.")
        found.append(tokens[key])
    return found


def _task_tokens(config: Mapping[str, Any]) -> list[int]:
    if "task" not in config and not ("language" in config and "task_to_id" in config):
        return []
    tokens, task = _choices(config, "task", "task_to_id"), config.get("task", "transcribe")
    one_of("task", task, tuple(tokens))
    return [tokens[task]]


def _choices(config: Mapping[str, Any], name: str, table: str) -> Mapping[str, int]:
    if not config.get("is_multilingual", True):
        raise OptionError(f"The model only transcribes English, so it takes no {name}.")
    if table not in config:
        raise OptionError(f"{name} needs {table} in the model's generation_config, which has none.")
    tokens: Mapping[str, int] = config[table]
    return tokens


def _forced_tokens(config: Mapping[str, Any]) -> list[int | None]:
    """What older configs put after the start. A language or a task replaces all of it."""
    if "language" in config or "task" in config:
        return []
    given = config.get("forced_decoder_ids", [])
    try:
        tokens = dict(given)
    except (TypeError, ValueError):
        tokens = {0: None}
    if list(tokens) != list(range(1, len(tokens) + 1)):
        raise OptionError(
            f"forced_decoder_ids must pair the positions from 1 on with tokens; got {given!r}. "
            "Pass language and task instead."
        )
    return list(tokens.values())
