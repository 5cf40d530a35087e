"""Join and divide batches of any structure along their first axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.compat.poptorch.structures import children_of, parser_of, rebuilt, tensors_in


def in_groups(batches: Iterable[Any], count: int, drop_last: bool) -> Iterator[Any]:
    """Each `count` batches as one."""
    remaining = iter(batches)
    while group := list(itertools.islice(remaining, count)):
        if len(group) == count or not drop_last:
            yield _joined(group)


def rebatched(batches: Iterable[Any], rows: int, drop_last: bool) -> Iterator[Any]:
    """The same rows in the same order, in batches of another size."""
    waiting: list[Any] = []
    available = 0
    for batch in batches:
        waiting.append(batch)
        available += _rows_of(batch)
        while available >= rows:
            whole, available = _joined(waiting), available - rows
            yield _part(whole, slice(rows)) if available else whole
            waiting = [_part(whole, slice(rows, None))] if available else []
    if available and not drop_last:
        yield _joined(waiting)


def _rows_of(batch: Any) -> int:
    sizes = {tensor.shape[:1] for tensor in tensors_in(batch)}
    if len(sizes) != 1 or () in sizes or any(x is not None for x in _other_values(batch)):
        raise Error(
            "Only tensors with the same number of rows can be rebatched. Leave the rest out of the "
            "batch, or use DataLoaderMode.Sync."
        )
    return sizes.pop()[0]


def _part(batch: Any, rows: slice) -> Any:
    return rebuilt(batch, [tensor[rows] for tensor in tensors_in(batch)])


def _joined(batches: Sequence[Any]) -> Any:
    first, *others = batches
    if not others:
        return first
    kept = _other_values(first)
    for values in map(_other_values, others):
        if len(values) != len(kept) or not all(map(np.array_equal, values, kept)):
            raise Error(
                "Batches differ in values that are not tensors, and so cannot be joined. Turn "
                "those into tensors, or register a parser with registerCustomArgParser."
            )
    columns = zip(*map(tensors_in, batches), strict=True)
    return rebuilt(first, [torch.cat([torch.atleast_1d(x) for x in parts]) for parts in columns])


def _other_values(batch: Any) -> list[Any]:
    """What a batch holds beside its tensors."""
    if parser_of(batch) or isinstance(batch, torch.Tensor):
        return []
    if (children := children_of(batch)) is None:
        return [batch]
    return [value for child in children.values() for value in _other_values(child)]
