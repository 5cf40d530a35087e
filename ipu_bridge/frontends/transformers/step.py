"""One step of decoding, written once for all families around the model's own `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache

from ipu_bridge.frontends.transformers.cache import PositionedLayer


class DecoderStep(torch.nn.Module):  # type: ignore[misc]
    """Takes a chunk of tokens for each row, and gives the best scores for one token of it.

    Few models take a position for each row. So the model is run on one row, and `torch.vmap`
    makes a batch of that.
    """

    def __init__(self, model: Any, max_length: int, candidates: int) -> None:
        super().__init__()
        self.model, self._max_length, self._candidates = model, max_length, candidates
        self._parameters_of_forward = inspect.signature(model.forward).parameters
        has_new_name = "cache" in self._parameters_of_forward
        self._cache_keyword = "cache" if has_new_name else "past_key_values"

    def examples(self, rows: int, chunk_size: int) -> dict[str, Any]:
        """The arguments of `forward` for a first step."""
        with torch.no_grad():
            result = self.model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=True)
        cache = [
            x.new_zeros(rows, x.shape[1], self._max_length, x.shape[3])
            for layer in getattr(result, self._cache_keyword).layers
            for x in (layer.keys, layer.values)
        ]
        tokens = torch.zeros(rows, chunk_size, dtype=torch.int32)
        starts, lasts = (torch.zeros(rows, dtype=torch.int32) for _ in range(2))
        return {"tokens": tokens, "starts": starts, "lasts": lasts, "cache": cache}

    def forward(self, tokens: Any, starts: Any, lasts: Any, cache: Sequence[Any]) -> Any:
        """A row's chunk begins at the position in `starts`. `lasts` says which token is scored."""
        arguments = (tokens.long(), starts.long(), lasts.long())
        if len(tokens) == 1:
            logits, *cache = self._row(*arguments, *cache)
        else:
            stacked = torch.vmap(self._row)(*(x.unsqueeze(1) for x in (*arguments, *cache)))
            logits, *cache = (x.squeeze(1) for x in stacked)
        scores, ids = logits.topk(min(self._candidates, logits.shape[1]))
        return scores, ids.int(), *cache

    def _row(self, tokens: Any, start: Any, last: Any, *held: Any) -> tuple[Any, ...]:
        """Each tensor has a batch of one."""
        start, chunk_size = start[0], tokens.shape[1]
        pairs = zip(held[::2], held[1::2], strict=True)
        layers = [PositionedLayer(keys, values, start) for keys, values in pairs]
        arguments = {
            "input_ids": tokens,
            "attention_mask": (torch.arange(self._max_length) < start + chunk_size)[None].long(),
            "use_cache": True,
            self._cache_keyword: Cache(layers=layers),
        }
        if "position_ids" in self._parameters_of_forward:
            arguments["position_ids"] = (torch.arange(chunk_size) + start)[None]
        # The head is often the largest product, so it sees only the token that is scored.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: given[0].index_select(1, last)):
            logits = self.model(**arguments).logits
        return logits[:, 0], *(x for layer in layers for x in (layer.keys, layer.values))
