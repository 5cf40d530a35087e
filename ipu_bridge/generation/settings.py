"""The settings of `generate`, under transformers' names and with its defaults."""

from __future__ import annotations

import difflib
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from ipu_bridge.base.checks import count, flag, number, whole
from ipu_bridge.errors import OptionError

_log = logging.getLogger("ipu_bridge")
_LARGEST = 2**31 - 1
_size = partial(whole, low=0, high=_LARGEST)
_token = partial(whole, low=-_LARGEST, high=_LARGEST)  # some models say "no token" with -1
_share = partial(number, low=0, high=1)


def _plain(given: Any) -> Any:
    """A tensor as a list or a number."""
    return given.tolist() if hasattr(given, "tolist") else given


def _listed(given: Any) -> list[Any]:
    given = _plain(given)
    return list(given) if isinstance(given, list | tuple | set | range) else [given]


def _tokens(name: str, given: Any) -> tuple[int, ...]:
    return tuple(_token(f"Each token of {name}", token) for token in _listed(given))


def _phrases(name: str, given: Any) -> tuple[tuple[int, ...], ...]:
    if not all(isinstance(phrase, list | tuple) and phrase for phrase in _listed(given)):
        raise OptionError(f"{name} must be a list of lists of tokens; got {given!r}.")
    return tuple(_tokens(name, phrase) for phrase in given)


def _penalty(name: str, given: Any) -> float:
    if number(name, given, 0) in (0, math.inf):
        raise OptionError(f"{name} must be above 0 and finite; got {given!r}.")
    return float(given)


def _setting(off: Any, check: Callable[[str, Any], Any], names_tokens: bool = False) -> Any:
    return field(default=off, metadata={"check": check, "names_tokens": names_tokens})


@dataclass(frozen=True)
class Settings:
    """Each default here turns its setting off, which is also what None asks for."""

    max_new_tokens: int | None = _setting(None, partial(count, most=_LARGEST))
    max_length: int | None = _setting(None, partial(count, most=_LARGEST))
    min_new_tokens: int | None = _setting(None, _size)
    min_length: int = _setting(0, _size)
    do_sample: bool = _setting(False, flag)
    temperature: float = _setting(1.0, partial(number, low=0))
    top_k: int = _setting(0, _size)
    top_p: float = _setting(1.0, _share)
    min_p: float = _setting(0.0, _share)
    repetition_penalty: float = _setting(1.0, _penalty)
    no_repeat_ngram_size: int = _setting(0, _size)
    bad_words_ids: tuple[tuple[int, ...], ...] = _setting((), _phrases, names_tokens=True)
    suppress_tokens: tuple[int, ...] = _setting((), _tokens, names_tokens=True)
    begin_suppress_tokens: tuple[int, ...] = _setting((), _tokens, names_tokens=True)
    forced_bos_token_id: int | None = _setting(None, _token, names_tokens=True)
    forced_eos_token_id: tuple[int, ...] = _setting((), _tokens, names_tokens=True)
    eos_token_id: tuple[int, ...] = _setting((), _tokens, names_tokens=True)
    bos_token_id: int | None = _setting(None, _token, names_tokens=True)
    pad_token_id: int | None = _setting(None, _token, names_tokens=True)
    decoder_start_token_id: int | None = _setting(None, _token, names_tokens=True)

    @property
    def padding_token(self) -> int | None:
        """What follows a text that ends before the others."""
        if self.pad_token_id is None and self.eos_token_id:
            return self.eos_token_id[0]
        return self.pad_token_id

    def total_length(self, prompt_length: int) -> int | None:
        """The most tokens that max_length allows a text, its prompt included."""
        return self.max_length


_DECLARED = {declared.name: declared.metadata for declared in fields(Settings)}
_TRANSFORMERS_DEFAULTS = {"top_k": 50}

# What transformers has and this package lacks, each with the value that asks for nothing.
_UNSUPPORTED: Mapping[str, Any] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale"], 1.0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], 0.0),
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], False),
    **dict.fromkeys(["output_attentions", "output_hidden_states", "synced_gpus"], False),
    **dict.fromkeys(["remove_invalid_values", "token_healing", "use_mtp"], False),
    **dict.fromkeys(["max_time", "stop_strings", "stopping_criteria", "logits_processor"]),
    **dict.fromkeys(["top_h", "sequence_bias", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["constraints", "force_words_ids", "prefix_allowed_tokens_fn"]),
    **dict.fromkeys(["assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"]),
    **dict.fromkeys(["watermarking_config", "dola_layers", "custom_generate"]),
    **dict.fromkeys(["inputs_embeds", "past_key_values", "position_ids", "encoder_outputs"]),
}
# These change how transformers computes, or only a beam search, and never the tokens here.
_WITHOUT_EFFECT = frozenset(
    {"use_cache", "cache_implementation", "max_cache_len", "prefill_chunk_size", "low_memory"}
    | {"compile_config", "disable_compile", "renormalize_logits"}
    | {"early_stopping", "length_penalty"}
)


def settings_for(
    arguments: Mapping[str, Any],
    model_config: Mapping[str, Any],
    vocabulary_size: int,
    generation_config: Any = None,
) -> Settings:
    """The arguments come before `generation_config`, and that before the model's own.

    A config may hold entries that transformers does not know either, so only arguments are refused
    for their names.
    """
    for name in sorted(arguments.keys() - {*_DECLARED, *_UNSUPPORTED, *_WITHOUT_EFFECT}):
        close = difflib.get_close_matches(name, _DECLARED, n=1, cutoff=0.8)
        way_out = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(_DECLARED)}."
        raise OptionError(f"generate does not support the argument {name!r}. {way_out}")
    given = {**config_entries(generation_config), **arguments}
    values = {}
    for name, value in {**_TRANSFORMERS_DEFAULTS, **config_entries(model_config), **given}.items():
        label = name if name in given else f"{name} in the model's generation_config"
        if value is None:
            continue
        if name in _UNSUPPORTED:
            _require_neutral(name, _plain(value), label)
        elif name in _DECLARED:
            values[name] = _DECLARED[name]["check"](label, _plain(value))
            # A model's own config may name tokens that it lacks. Unless forced, they never come.
            if _DECLARED[name]["names_tokens"] and (name in given or name.startswith("forced")):
                _require_in_vocabulary(label, values[name], vocabulary_size)
    settings = Settings(**values)
    if settings.do_sample and settings.temperature in (0, math.inf):
        raise OptionError(
            f"Sampling needs a finite temperature above 0; got {settings.temperature:g}. "
            "For the most likely token, pass do_sample=False."
        )
    if given.get("max_length") and settings.max_new_tokens:
        _log.warning(
            "max_length=%d has no effect, because max_new_tokens is %d.",
            settings.max_length,
            settings.max_new_tokens,
        )
    return settings


def config_entries(config: Any) -> dict[str, Any]:
    """What a config sets. It leaves a setting open with None."""
    if config is None:
        return {}
    entries = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(entries, Mapping):
        raise OptionError(
            f"generation_config must be a GenerationConfig or a dict; got {type(config).__name__}."
        )
    return {name: value for name, value in entries.items() if value is not None}


def _require_neutral(name: str, value: Any, label: str) -> None:
    neutral = _UNSUPPORTED[name]
    if value != neutral and value not in ([], (), {}):
        shown = f", which is {value!r}" if isinstance(value, int | float) else ""
        raise OptionError(
            f"generate does not support {label}{shown}. To generate without it, "
            f"pass {name}={neutral}."
        )


def _require_in_vocabulary(label: str, tokens: Any, vocabulary_size: int) -> None:
    if isinstance(tokens, tuple):
        for each in tokens:
            _require_in_vocabulary(label, each, vocabulary_size)
    elif not 0 <= tokens < vocabulary_size:
        raise OptionError(
            f"{label} has the token {tokens}, but the model's tokens are 0 to "
            f"{vocabulary_size - 1:,}."
        )
