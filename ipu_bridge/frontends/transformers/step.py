"""One step of decoding, written once for all families around the model's own `forward`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from ipu_bridge.frontends.source import Provider, Source
from ipu_bridge.frontends.torch.module_source import ModuleSource
from ipu_bridge.frontends.transformers.cache import (
    PositionedLayer,
    left_padded_layers,
    positioned_layers,
)
from ipu_bridge.frontends.transformers.working_copy import refusal

USE_COMPILE = "Use another model, or compile its forward with use_cache=False for each token."


class _StepSource(ModuleSource):
    _runs_optimizer = False  # lowering folds a step's constants too, in a fraction of the time


class DecoderStep(torch.nn.Module, Provider):  # type: ignore[misc]
    """Takes a chunk of tokens for each row, and gives the best scores for one token of it.

    Few models take a position for each row. So the model is run on one row, and `torch.vmap`
    makes a batch of that.
    """

    def __init__(self, model: Any, max_length: int, candidates: int) -> None:
        super().__init__()
        self.model, self._max_length, self._candidates = model, max_length, candidates
        self._parameters_of_forward = inspect.signature(model.forward).parameters
        self._cache_keyword = cache_keyword(model)

    def _as_source(self, example_inputs: Any, input_shapes: Any) -> Source:
        return _StepSource(self, example_inputs, input_shapes)

    def examples(self, rows: int, chunk_size: int) -> dict[str, Any]:
        """The arguments of `forward` for a first step."""
        with torch.no_grad():
            result = self.model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=True)
        cache = [
            x.new_zeros(rows, x.shape[1], self._max_length, x.shape[3])
            for x in keys_and_values(self.model, result.get(self._cache_keyword))
        ]
        tokens = torch.zeros(rows, chunk_size, dtype=torch.int32)
        starts, lasts = (torch.zeros(rows, dtype=torch.int32) for _ in range(2))
        return {"tokens": tokens, "starts": starts, "lasts": lasts, "cache": cache}

    def forward(self, tokens: Any, starts: Any, lasts: Any, cache: Sequence[Any]) -> Any:
        """A row's chunk begins at the position in `starts`. `lasts` says which token is scored."""
        logits, *cache = self.logits_and_cache(tokens.long(), starts.long(), lasts.long(), *cache)
        scores, ids = logits.topk(min(self._candidates, logits.shape[1]))
        return scores, ids.int(), *cache

    def logits_and_cache(self, *tensors: Any) -> Sequence[Any]:
        """It takes the arguments of `forward`, with the cache spread out."""
        if len(tensors[0]) == 1:
            return self._row(*tensors)
        stacked = torch.vmap(self._row)(*(x.unsqueeze(1) for x in tensors))
        return [x.squeeze(1) for x in stacked]

    def _row(self, tokens: Any, start: Any, last: Any, *held: Any) -> tuple[Any, ...]:
        """Each tensor has a batch of one."""
        chunk_size = tokens.shape[1]
        layers = positioned_layers(held, start[0], chunk_size)
        mask = (torch.arange(self._max_length) < start[0] + chunk_size)[None].long()
        with _head_on(self.model, lambda hidden: hidden.index_select(1, last)):
            return self._run(tokens, start, mask, layers)

    def _run(
        self, tokens: Any, starts: Any, mask: Any, layers: Sequence[PositionedLayer]
    ) -> tuple[Any, ...]:
        arguments = {
            "input_ids": tokens,
            "attention_mask": mask,
            "use_cache": True,
            self._cache_keyword: Cache(layers=layers),
        }
        if "position_ids" in self._parameters_of_forward:
            arguments["position_ids"] = torch.arange(tokens.shape[1]) + starts[:, None]
        logits = self.model(**arguments).logits
        return logits[:, 0], *(x for layer in layers for x in (layer.keys, layer.values))


class LeftPaddedStep(DecoderStep):
    """Shows the model a left-padded batch, which costs a gather of the cache at each step.

    It is for models that take the newest tokens to be the cache's last, or that vmap cannot run.
    """

    def logits_and_cache(self, *tensors: Any) -> Sequence[Any]:
        tokens, starts, lasts, *held = tensors
        rows, chunk_size = tokens.shape
        layers, mask = left_padded_layers(held, starts, chunk_size)
        scored = torch.arange(rows) * chunk_size + lasts
        with _head_on(self.model, lambda x: x.flatten(0, 1).index_select(0, scored)[:, None]):
            return self._run(tokens, starts, mask, layers)


def cache_keyword(model: Any) -> str:
    """Releases of transformers differ in what they call it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def keys_and_values(model: Any, cache: Any) -> list[Any]:
    """The tensors of a cache that the model has filled. It must hold nothing else."""
    layers = getattr(cache, "layers", None) or [cache]
    for layer in layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None:
            found = "no cache of layers" if layer is None else f"a {type(layer).__name__}"
            raise refusal(
                model,
                f"a generator holds each layer's keys and values, but this model returns {found}",
                USE_COMPILE,
            )
    return [x for layer in layers for x in (layer.keys, layer.values)]


@contextlib.contextmanager
def _head_on(model: Any, select: Any) -> Iterator[None]:
    """The head is often the largest product, so it sees only the tokens that are scored."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, given: select(given[0])):
        yield
