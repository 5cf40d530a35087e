"""Count who reads each weight, because changing a shared one would store it twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import onnx_ir as ir

from ipu_bridge.dialect.values import layout, operands


class Readers:
    """Counts by address, because a tied weight can be several views of one array."""

    def __init__(self, graph: ir.Graph) -> None:
        values = (*(value for node in graph for value in operands(node)), *graph.outputs)
        self._counts = Counter(_memory(v) for v in values if v.const_value is not None)

    def of(self, weight: ir.Value) -> int:
        return self._counts[_memory(weight)]


def _memory(weight: ir.Value) -> Hashable:
    place = layout(weight)
    return weight if place is None else (place.storage, place.offset)
