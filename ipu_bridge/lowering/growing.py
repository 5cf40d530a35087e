"""A sequence inside the body of a Loop, which adds one element to it in each trip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import onnx_ir as ir

from ipu_bridge.base.dtypes import I64
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context


class GrowingSequence(list[ir.Value]):
    """Only its end is at hand. A rule that treats it as a plain list is refused.

    When a trip begins, it has `start` elements and one for each earlier trip. `latest` gives the
    last of those, and `added` has what the trip has added since.
    """

    def __init__(
        self,
        start: int,
        trip: ir.Value,
        latest: Callable[[], ir.Value],
        added: Sequence[ir.Value] = (),
    ) -> None:
        self._start, self._trip, self._latest, self.added = start, trip, latest, tuple(added)

    def length(self, g: Context) -> ir.Value:
        return g.add(g.cast(self._trip, I64), self._start + len(self.added))

    def at(self, g: Context, position: ir.Value) -> ir.Value:
        back = self._from_end(g, position)
        if not 0 < back <= len(self.added) + 1:
            self._refuse()
        return self.added[-back] if back <= len(self.added) else self._latest()

    def inserted(self, g: Context, item: ir.Value, position: ir.Value | None) -> GrowingSequence:
        if position is not None and self._from_end(g, position):
            self._refuse()
        return GrowingSequence(self._start, self._trip, self._latest, [*self.added, item])

    def is_version_of(self, other: GrowingSequence) -> bool:
        return self._latest is other._latest

    def _from_end(self, g: Context, position: ir.Value) -> int:
        def distance(index: Any, length: Any) -> Any:
            return length * (index >= 0) - index

        found = g.trips.same_in_all(distance, position, self.length(g)) if g.trips else None
        return self._refuse() if found is None else int(found.item())

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("it needs more of a sequence than its end")

    __iter__ = __len__ = __getitem__ = _refuse
