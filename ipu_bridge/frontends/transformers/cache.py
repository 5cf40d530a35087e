"""A cache of fixed length for one row, which is written at a position."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin


class PositionedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's keys and values, as [1, heads, length, width]. New ones go in from `start` on.

    It always holds every position. The model's own mask hides those ahead, and those behind a
    sliding window.
    """

    is_compileable = True
    is_sliding = False

    def __init__(self, keys: Any, values: Any, start: Any) -> None:
        super().__init__()
        self.keys, self.values, self._start = keys, values, start
        self.is_initialized = True

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        """The tensors exist from the start."""

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        positions = (torch.arange(key_states.shape[2]) + self._start).view(1, 1, -1, 1)
        self.keys = self.keys.scatter(2, positions.expand_as(key_states), key_states)
        self.values = self.values.scatter(2, positions.expand_as(value_states), value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._start

    def get_max_length(self) -> int:
        return self.keys.shape[2]
