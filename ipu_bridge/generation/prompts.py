"""Read the tensors that `generate` is given, as one prompt for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.errors import InputError
from ipu_bridge.generation.settings import Settings

TENSOR_NAMES = (
    "input_ids",
    "input_features",
    "attention_mask",
    "token_type_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
)


@dataclass(frozen=True)
class Prompt:
    """What the decoder begins with, and what the encoder reads if there is one."""

    tokens: list[int]
    padding: list[int] = field(default_factory=list)  # the masked tokens before them
    encoder_inputs: Mapping[str, Array] = field(default_factory=dict)  # without a batch axis
    languages: Sequence[int] = ()  # if any, the model's choice of these replaces the second token


def decoder_prompts(
    tensors: Mapping[str, Any], settings: Settings, vocabulary_size: int
) -> list[Prompt]:
    """The prompts of a model without an encoder."""
    _refuse_others(tensors, ["input_ids", "attention_mask"])
    if "input_ids" not in tensors and settings.bos_token_id is None:
        raise InputError("generate needs input_ids, since the model has no bos_token_id.")
    given = tensors.get("input_ids", [settings.bos_token_id])
    tokens = _token_rows("input_ids", given, vocabulary_size)
    return _left_padded("input_ids", tokens, _attention_mask(tensors, tokens, settings))


def encoder_decoder_prompts(
    tensors: Mapping[str, Any], settings: Settings, vocabulary_size: int
) -> list[Prompt]:
    """The prompts of a model whose encoder reads tokens."""
    texts = encoder_inputs(tensors, "input_ids", vocabulary_size)
    start = start_token(settings, vocabulary_size)
    tensors = {"decoder_input_ids": [[start]] * len(texts), **tensors}
    return given_beginnings(tensors, texts, vocabulary_size, start)


def encoder_inputs(
    tensors: Mapping[str, Any], main: str, vocabulary_size: int
) -> list[dict[str, Array]]:
    """Each row's inputs for an encoder that reads `main`."""
    _refuse_others(tensors, [main, "attention_mask", "decoder_input_ids", "decoder_attention_mask"])
    if main not in tensors:
        raise InputError(f"generate needs the encoder's {main}.")
    if main == "input_features":  # a mask of frames only serves timestamps and long recordings
        return [{main: row} for row in _feature_rows(tensors[main])]
    tokens = _token_rows(main, tensors[main], vocabulary_size)
    masks = _given_mask(tensors, "attention_mask", tokens)
    return [{main: row, "attention_mask": mask} for row, mask in zip(tokens, masks, strict=True)]


def start_token(settings: Settings, vocabulary_size: int) -> int:
    start = settings.decoder_start_token_id
    start = settings.bos_token_id if start is None else start
    if start is None:
        raise InputError("The model names no token to begin with. Pass decoder_start_token_id.")
    return int(_token_rows("decoder_start_token_id", [start], vocabulary_size).item())


def given_beginnings(
    tensors: Mapping[str, Any],
    inputs: Sequence[Mapping[str, Array]],
    vocabulary_size: int,
    start: int | None = None,
) -> list[Prompt]:
    """The prompts in decoder_input_ids. `start` is put before them if none begins with it."""
    name = "decoder_input_ids"
    tokens = _token_rows(name, tensors[name], vocabulary_size)
    if len(tokens) != len(inputs):
        raise InputError(
            f"{name} has {len(tokens)} rows, but the encoder's input has {len(inputs)}."
        )
    mask = _given_mask(tensors, "decoder_attention_mask", tokens)
    if start is not None and (tokens[:, 0] != start).all():
        tokens, mask = np.insert(tokens, 0, start, axis=1), np.insert(mask, 0, 1, axis=1)
    if not mask.all():  # models differ in whether such padding takes up positions
        raise InputError(
            "generate does not support padding in decoder_input_ids. "
            "Give beginnings of different lengths in separate calls."
        )
    return [Prompt(row, [], own) for row, own in zip(tokens.tolist(), inputs, strict=True)]


def _refuse_others(tensors: Mapping[str, Any], taken: list[str]) -> None:
    for name in sorted(tensors.keys() - taken):
        way_out = " Pass return_token_type_ids=False to the tokenizer." * (name == "token_type_ids")
        raise InputError(f"This model's generate takes {', '.join(taken)}; got {name}.{way_out}")


def _array(name: str, given: Any) -> Array:
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str | Mapping):
        raise InputError(
            f"{name} must be a tensor or a list of numbers; got {type(first).__name__}. "
            "Call generate(**tokenizer(text))."
        )
    try:
        return np.array(given) if isinstance(given, list | tuple) else to_iarray(given).numpy()
    except InputError as error:
        raise InputError(f"{name} cannot be read. {error}") from None
    except (ValueError, TypeError):
        raise InputError(
            f"{name} must hold numbers, in rows of one length. Pass padding=True to the tokenizer."
        ) from None


def _token_rows(name: str, given: Any, vocabulary_size: int) -> Array:
    tokens = _array(name, given)
    if tokens.ndim not in (1, 2) or tokens.size == 0:
        raise InputError(f"{name} must be rows of at least one token; its shape is {tokens.shape}.")
    if tokens.dtype.kind not in "iu":
        raise InputError(f"{name} must hold a tokenizer's whole numbers; got {tokens.dtype.name}.")
    if (unknown := tokens[(tokens < 0) | (tokens >= vocabulary_size)]).size:
        raise InputError(
            f"{name} has the token {unknown[0]}, but the model's tokens are 0 to "
            f"{vocabulary_size - 1:,}. Use the model's own tokenizer."
        )
    return np.atleast_2d(tokens).astype(np.int64)


def _feature_rows(given: Any) -> Array:
    features = _array("input_features", given)
    if features.ndim != 3 or features.size == 0 or features.dtype.kind in "OUSc":
        raise InputError(
            "input_features must be numbers of the shape (rows, features, frames); "
            f"got {features.dtype.name} of the shape {features.shape}."
        )
    if not np.isfinite(features).all():
        raise InputError("input_features holds NaN or infinity. Check the recording.")
    return features


def _attention_mask(tensors: Mapping[str, Any], tokens: Array, settings: Settings) -> Array:
    """Without a mask, pad tokens are padding, unless they also end a text."""
    pad = settings.pad_token_id
    if tensors.keys() == {"input_ids"} and pad is not None and pad not in settings.eos_token_id:
        return _mask("The mask that pad_token_id implies", tokens != pad, tokens)
    return _given_mask(tensors, "attention_mask", tokens)


def _given_mask(tensors: Mapping[str, Any], name: str, tokens: Array) -> Array:
    return _mask(name, tensors[name], tokens) if name in tensors else np.ones_like(tokens)


def _mask(name: str, given: Any, tokens: Array) -> Array:
    mask = np.atleast_2d(_array(name, given))
    if mask.shape != tokens.shape:
        raise InputError(f"{name} has the shape {mask.shape}, but the tokens have {tokens.shape}.")
    if not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"{name} must hold only 0 and 1.")
    if (empty := np.flatnonzero(~mask.any(axis=1))).size:
        raise InputError(f"{name} hides all of row {empty[0]}. A prompt needs a token.")
    return mask.astype(np.int64)


def _left_padded(name: str, tokens: Array, mask: Array) -> list[Prompt]:
    if (wrong := np.flatnonzero((np.diff(mask) < 0).any(axis=1))).size:
        raise InputError(
            f"Row {wrong[0]} of {name} has padding after a token, but new tokens must follow the "
            'prompt directly. Pad on the left: pass padding_side="left" to the tokenizer.'
        )
    pairs = zip(tokens.tolist(), mask.argmax(axis=1).tolist(), strict=True)
    return [Prompt(row[first:], row[:first]) for row, first in pairs]
