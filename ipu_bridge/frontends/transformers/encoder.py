"""The two halves of an encoder-decoder model, each around the model's own `forward`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ipu_bridge.errors import Error
from ipu_bridge.frontends.causes import cause_of
from ipu_bridge.frontends.comparison import difference
from ipu_bridge.frontends.transformers.checking import checked_step
from ipu_bridge.frontends.transformers.step import (
    USE_COMPILE,
    DecoderStep,
    cache_keyword,
    keys_and_values,
)
from ipu_bridge.frontends.transformers.working_copy import refusal

_TOLERANCE = 1e-3  # of the largest logit
_FRAMES_PER_POSITION = 2  # the stride of the convolutions that begin an encoder of speech


class EncoderPass(torch.nn.Module):  # type: ignore[misc]
    """Takes one text or recording, and gives each decoder layer's keys and values for it.

    The model makes those in its decoder, so that runs for one token. The export drops the rest
    of it. For a text the last result marks the padding, so that zeros leave no row wholly hidden.
    """

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        self.model, self._max_length = model, max_length

    def examples(self) -> dict[str, Any]:
        """The arguments of `forward`."""
        name, config = self.model.main_input_name, self.model.config
        if name == "input_ids":
            positions = torch.arange(self._max_length, dtype=torch.int32)[None]
            tokens = positions % self.model.get_encoder().get_input_embeddings().num_embeddings
            return {name: tokens, "attention_mask": (positions <= self._max_length // 2).int()}
        if name == "input_features" and hasattr(config, "num_mel_bins"):
            shape = (1, config.num_mel_bins, _FRAMES_PER_POSITION * config.max_source_positions)
            features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            return {name: features.to(self.model.dtype)}
        raise refusal(
            self.model,
            f"its encoder takes {name}, and a generator's takes tokens, or a spectrogram of fixed "
            "size as Whisper's does",
            USE_COMPILE,
        )

    def forward(
        self, input_ids: Any = None, attention_mask: Any = None, input_features: Any = None
    ) -> tuple[Any, ...]:
        inputs, padding = {"input_features": input_features}, []
        if input_ids is not None:
            inputs = {"input_ids": input_ids.long(), "attention_mask": attention_mask.long()}
            padding = [1 - attention_mask]
        token = torch.zeros(1, 1, dtype=torch.long)
        result = self.model(**inputs, decoder_input_ids=token, use_cache=True)
        cache = getattr(result.get(cache_keyword(self.model)), "cross_attention_cache", None)
        return *keys_and_values(self.model, cache), *padding


class AttendingStep(DecoderStep):
    """A step whose state ends with `count` results of the encoder, which it only reads."""

    def __init__(self, plain: DecoderStep, count: int) -> None:
        super().__init__(plain.model, plain._max_length, plain._candidates)
        self._plain_step, self._count = plain.logits_and_cache, count

    def forward(  # type: ignore[override]
        self, tokens: Any, starts: Any, lasts: Any, cache: Sequence[Any], encoded: Sequence[Any]
    ) -> Any:
        return *super().forward(tokens, starts, lasts, [*cache, *encoded]), *encoded

    def _row(self, *tensors: Any) -> tuple[Any, ...]:
        with _as_decoder_only(self.model, tensors[-self._count :]):
            return tuple(self._plain_step(*tensors[: -self._count]))


def language_codes() -> dict[str, str]:
    """The code of each language that Whisper knows, by its name in English."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE  # slow to import

    return dict(TO_LANGUAGE_CODE)


def checked_attending_step(
    encoder: EncoderPass, max_length: int, rows: int, chunk_size: int, candidates: int
) -> tuple[AttendingStep, dict[str, Any]]:
    """A step that agrees with the model's plain forward, and its example inputs."""
    model, encoded = encoder.model, _checked_encoding(encoder)
    with _as_decoder_only(model, encoded):
        plain, examples = checked_step(model, max_length, rows, chunk_size, candidates)
    examples["encoded"] = [x.expand(rows, *x.shape[1:]).contiguous() for x in encoded]
    return AttendingStep(plain, len(encoded)), examples


@torch.no_grad()  # type: ignore[untyped-decorator]
def _checked_encoding(encoder: EncoderPass) -> Sequence[Any]:
    """The encoder's results for its example. They must be all that the decoder needs of it."""
    model, inputs, tokens = encoder.model, encoder.examples(), torch.arange(2)[None]
    try:
        encoded = encoder(**inputs)
        wanted = model(**_without_padding(inputs), decoder_input_ids=tokens).logits
        with _as_decoder_only(model, encoded):
            got = model(input_ids=tokens, use_cache=True).logits
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = f"its forward fails with the encoder's results given to it ({cause_of(error)})"
        raise refusal(model, cause, USE_COMPILE) from error
    if fault := difference([got.numpy()], [wanted.numpy()], _TOLERANCE):
        cause = f"with its input padded, and the encoder's keys and values cached, {fault}"
        raise refusal(model, cause, USE_COMPILE)
    return encoded


def _without_padding(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    if "attention_mask" not in inputs:
        return inputs
    return {"input_ids": inputs["input_ids"][:, : inputs["attention_mask"].sum()].long()}


@contextlib.contextmanager
def _as_decoder_only(model: Any, encoded: Sequence[Any]) -> Iterator[None]:
    """Meanwhile the model takes and returns what a decoder-only one does, for one encoded text."""
    keyword, width = cache_keyword(model), model.get_encoder().config.hidden_size

    def arguments(_: Any, args: Any, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        (rows, length), own = given["input_ids"].shape, given.get(keyword)
        held = [x.expand(rows, *x.shape[1:]) for x in encoded]
        mask = {"attention_mask": _additive_mask(held.pop(), length)} if len(held) % 2 else {}
        crossed = Cache(layers=list(map(_filled_layer, held[::2], held[1::2])))
        return args, {
            "decoder_input_ids": given["input_ids"],
            "decoder_attention_mask": given.get("attention_mask"),
            # With its keys and values cached, only the shape of this is read.
            "encoder_outputs": BaseModelOutput(torch.zeros(rows, held[0].shape[2], width)),
            "use_cache": True,
            keyword: EncoderDecoderCache(DynamicCache() if own is None else own, crossed),
            **mask,
        }

    def with_own_cache(_: Any, __: Any, result: Any) -> None:
        result[keyword] = result[keyword].self_attention_cache

    with (
        model.register_forward_pre_hook(arguments, with_kwargs=True),
        model.register_forward_hook(with_own_cache),
    ):
        yield


def _additive_mask(padding: Any, queries: int) -> Any:
    """Given a plain mask, transformers would branch on its values, which vmap cannot do."""
    mask = torch.where(padding > 0, torch.finfo(torch.float32).min, torch.zeros(()))
    return mask[:, None, None].expand(-1, 1, queries, -1)


def _filled_layer(keys: Any, values: Any) -> DynamicLayer:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
