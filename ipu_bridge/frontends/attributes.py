"""Remember a live model's attributes, to tell which of them a call changed and to undo that."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any


class Attributes:
    """The attributes of a model's parts, and the items of those that are dicts, lists or sets.

    The two are restored together, since a flag may say that hooks have been added to a dict.
    """

    def __init__(self, parts: Sequence[tuple[str, Any]]) -> None:
        self._tables = [
            (path, table, dict(table))
            for path, part in parts
            for table in (vars(part), part._buffers)
        ]
        self._containers = [
            (joined(path, name), value, _items(value))
            for path, part in parts
            for name, value in vars(part).items()
            if isinstance(value, dict | list | set | collections.deque) and name != "_buffers"
        ]

    def changed(self) -> list[str]:
        assigned = [
            joined(path, name)
            for path, table, before in self._tables
            for name, value in table.items()
            if name not in before or before[name] is not value
        ]
        return [*assigned, *(key for key, now, old in self._containers if _differ(now, old))]

    def restore(self) -> None:
        for _, table, before in self._tables:
            table.clear()
            table.update(before)
        for _, container, items in self._containers:
            if _differ(container, items):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(items[::2], items[1::2], strict=True))
                elif isinstance(container, set):
                    container.update(items)
                else:
                    container.extend(items)


def _items(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def _differ(container: Any, items: Sequence[Any]) -> bool:
    return list(map(id, _items(container))) != list(map(id, items))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
