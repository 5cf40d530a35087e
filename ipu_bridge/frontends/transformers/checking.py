"""Find a step that gives a model's own results.

A forward may assume things of its cache that a step does not keep, and then be wrong without an
error. Only numbers show that.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache

from ipu_bridge.errors import Error
from ipu_bridge.frontends.causes import cause_of
from ipu_bridge.frontends.transformers.step import (
    USE_COMPILE,
    DecoderStep,
    LeftPaddedStep,
    cache_keyword,
    keys_and_values,
)
from ipu_bridge.frontends.transformers.working_copy import refusal

_TOLERANCE = 1e-3  # of the logits' spread; rounding gives about 1e-5
_CHUNK_SIZE = 3
_SHORTEST_TEXT = 16


class _Reference(NamedTuple):
    """What the plain forward gives for one text."""

    tokens: Any
    logits: dict[int, Any]  # by position, for the first and the last two chunks
    cache: list[Any]


def checked_step(
    model: Any, max_length: int, rows: int, chunk_size: int, candidates: int
) -> tuple[DecoderStep, dict[str, Any]]:
    """The cheapest step that agrees with the model's plain forward, and its example inputs."""
    if model.get_output_embeddings() is None:
        raise refusal(model, "it has no language-model head", "Load it with AutoModelForCausalLM.")
    steps = [kind(model, max_length, candidates) for kind in (DecoderStep, LeftPaddedStep)]
    size = max(1, min(_CHUNK_SIZE, max_length // 2))
    try:
        examples = steps[0].examples(rows, chunk_size)
        reference = _reference(model, _text_length(model.config, max_length), size)
    except Error:
        raise
    except Exception as error:
        cause = f"its own forward fails on a text of token ids ({cause_of(error)})"
        raise refusal(
            model, cause, "A generator needs a model that takes only input_ids."
        ) from error
    faults = []
    for step in steps:
        with warnings.catch_warnings(action="ignore"):  # vmap warns of each kernel that it lacks
            fault = _fault(step, reference, max_length, size)
        if not fault:
            return step, examples
        faults.append(fault)
    raise refusal(
        model,
        f"with a cache of fixed length, {faults[0]}; with that cache padded on the left, "
        f"{faults[1]}",
        USE_COMPILE,
    )


def _text_length(config: Any, max_length: int) -> int:
    """Long enough to pass each attention window that a text can pass."""
    windows = [
        value
        for name, value in config.get_text_config(decoder=True).to_dict().items()
        if ("window" in name or "chunk" in name) and isinstance(value, int) and value < max_length
    ]
    return min(max_length, max([0, *windows]) + _SHORTEST_TEXT)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _reference(model: Any, length: int, size: int) -> _Reference:
    count = model.get_input_embeddings().weight.shape[0]
    tokens = torch.randint(count, (length,), generator=torch.Generator().manual_seed(0))
    scored = [p for p in range(length) if p < 2 * size or p >= length - 2 * size]
    cache = DynamicCache()  # without a config, it keeps what is behind a window
    arguments = {"input_ids": tokens[None], "use_cache": True, cache_keyword(model): cache}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        logits = model(**arguments, logits_to_keep=torch.tensor(scored)).logits[0]
    else:
        logits = model(**arguments).logits[0, scored]
    return _Reference(tokens, dict(zip(scored, logits, strict=True)), keys_and_values(model, cache))


@torch.no_grad()  # type: ignore[untyped-decorator]
def _fault(step: DecoderStep, reference: _Reference, max_length: int, size: int) -> str | None:
    """Two rows take two chunks each, one at the text's start and one at its end."""
    length = len(reference.tokens)
    firsts = (0, max(0, length - 2 * size))
    cache: Sequence[Any] = [_filled(x, firsts, max_length) for x in reference.cache]
    for done, lasts in ((0, (size - 1, 0)), (size, (0, size - 1)))[: length // size]:
        starts = [first + done for first in firsts]
        tokens = torch.stack([reference.tokens[start : start + size] for start in starts])
        try:
            logits, *cache = step.logits_and_cache(
                tokens, torch.tensor(starts), torch.tensor(lasts), *cache
            )
        except MemoryError:
            raise
        except Exception as error:
            return f"its forward fails ({cause_of(error)})"
        for got, start, last in zip(logits, starts, lasts, strict=True):
            wanted = reference.logits[start + last]
            finite = wanted[wanted.abs() < torch.finfo(wanted.dtype).max]  # others ban a token
            spread = float(finite.max() - finite.min()) if len(finite) else 0.0
            if not torch.allclose(got, wanted, rtol=1e-5, atol=_TOLERANCE * spread, equal_nan=True):
                return (
                    f"its logits at position {start + last} are off by up to "
                    f"{float((got - wanted).abs().max()):.3g} from those of its plain forward"
                )
    return None


def _filled(whole: Any, lengths: Sequence[int], max_length: int) -> Any:
    """Rows that hold the first positions of `whole`. NaN shows a read of any other."""
    rows = whole.new_full((len(lengths), whole.shape[1], max_length, whole.shape[3]), torch.nan)
    for row, length in zip(rows, lengths, strict=True):
        row[:, :length] = whole[0, :, :length]
    return rows
