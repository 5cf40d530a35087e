"""What a backend provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ipu_bridge import _native
from ipu_bridge.base.dtypes import Array


class Session(Protocol):
    """One graph, loaded on one device."""

    def run(self, inputs: Sequence[_native.IArray]) -> list[Array]:
        """One step, its micro-batches joined along axis 0. Safe from several threads.

        Inputs and results have the graph's own order and dtypes.
        """
