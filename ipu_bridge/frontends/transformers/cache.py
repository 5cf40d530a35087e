"""A cache of fixed length, which is written at a position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin


class PositionedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's keys and values, as [rows, heads, length, width].

    New ones go in at `positions`. It always holds every position, and the model's own mask hides
    those behind a sliding window. The model reads it through `view`, in which the new ones come
    after `past_length` others.
    """

    is_compileable = True
    is_sliding = False

    def __init__(
        self, keys: Any, values: Any, positions: Any, past_length: Any, view: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        self.keys, self.values = keys, values
        self._positions, self._past_length, self._view = positions, past_length, view
        self.is_initialized = True

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        """The tensors exist from the start."""

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys = self.keys.scatter(2, self._positions.expand_as(key_states), key_states)
        self.values = self.values.scatter(2, self._positions.expand_as(value_states), value_states)
        return self._view(self.keys), self._view(self.values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._past_length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def positioned_layers(held: Sequence[Any], start: Any, chunk_size: int) -> list[PositionedLayer]:
    """The layers of one row, whose chunk begins at `start`. `held` alternates keys and values.

    What lies after the chunk is left from an earlier text, and is read as zeros. A mask would not
    hide an infinity there, since zero times that is NaN.
    """
    positions = (torch.arange(chunk_size) + start).view(1, 1, -1, 1)
    is_written = (torch.arange(held[0].shape[2]) < start + chunk_size).view(1, 1, -1, 1)
    zero = torch.zeros((), dtype=held[0].dtype)
    return _layers(held, positions, start, lambda x: torch.where(is_written, x, zero))


def left_padded_layers(
    held: Sequence[Any], starts: Any, chunk_size: int
) -> tuple[list[PositionedLayer], Any]:
    """The layers of all rows, read so that each row's chunk comes last, and the padding's mask.

    The padding repeats the row's first position, so nothing of an earlier text is read.
    """
    past_length = held[0].shape[2] - chunk_size
    positions = (torch.arange(chunk_size) + starts[:, None])[:, None, :, None]
    shifted = torch.arange(-past_length, chunk_size) + starts[:, None]
    sources = shifted.clamp(min=0)[:, None, :, None]
    layers = _layers(held, positions, past_length, lambda x: x.gather(2, sources.expand_as(x)))
    return layers, (shifted >= 0).long()


def _layers(
    held: Sequence[Any], positions: Any, past_length: Any, view: Callable[[Any], Any]
) -> list[PositionedLayer]:
    pairs = zip(held[::2], held[1::2], strict=True)
    return [PositionedLayer(keys, values, positions, past_length, view) for keys, values in pairs]
