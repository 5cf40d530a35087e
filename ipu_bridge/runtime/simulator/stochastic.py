"""Stochastic rounding: a result becomes one of the two nearest halves, and is right on average.

The draws are inputs of the graph, so that the same seeds give the same run. They are not the
IPU's draws.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.runtime.simulator.watch import Watch

# A larger tensor repeats the draws. The number is prime, so that no row gets those of another.
_DRAWS = 32_749
_STRIDE = 20_233  # between the first draws of two results
# Halves are 2**-11 to 2**-10 of their size apart, and at least 2**-24. So a step of this share
# always ends nearest to the next one, also at a power of two.
_STEP_SHARE = 0.625 * 2**-10
_LEAST_STEP = 0.625 * 2**-24
_STREAM = 1  # keeps these draws apart from Dropout's, which come from the same seeds


class StochasticWatch(Watch):
    """A `Watch` that rounds stochastically. Each run must be fed its `noise`."""

    def __init__(self, given: set[str]) -> None:
        super().__init__(given)
        self._inputs: list[str] = []
        self._results = 0

    def noise(self, seeds: Sequence[int]) -> dict[str, Array]:
        generator = np.random.default_rng(np.random.SeedSequence(seeds, spawn_key=[_STREAM]))
        return {name: generator.random(_DRAWS, F32) for name in self._inputs}

    def rounded(self, name: str) -> str:
        """The farther half is taken with the share of the gap by which the value is off."""
        out, nearest = self.out, super().rounded(name)
        error = out.op("Sub", name, nearest)
        step = out.op("Mul", out.op("Abs", nearest), out.constant(_STEP_SHARE, F32))
        step = out.op("Max", step, out.constant(_LEAST_STEP, F32))
        other = super().rounded(out.op("Add", nearest, out.op("Mul", out.op("Sign", error), step)))
        gap = out.op("Abs", out.op("Sub", other, nearest))
        is_taken = out.op("Less", out.op("Mul", self._uniform(name), gap), out.op("Abs", error))
        return out.op("Where", is_taken, other, nearest)

    def _uniform(self, like: str) -> str:
        """Numbers in [0, 1), in the shape of `like`.

        All results share the draws, which is much cheaper than drawing for each. Each adds a
        random shift of its own, which makes every number independent of earlier roundings.
        """
        out = self.out
        self._inputs = self._inputs or [out.input(F32, (_DRAWS,)) for _ in range(2)]
        (draws, shifts), index = self._inputs, self._results
        self._results += 1
        start = out.ints([index * _STRIDE % _DRAWS])
        end = out.op("Add", start, out.reshape(out.op("Size", like), [1]))
        repeats = out.op("Add", out.op("Div", end, out.ints([_DRAWS])), out.ints([1]))
        own = out.op("Slice", out.op("Tile", draws, repeats), start, end)
        shifted = out.op("Add", own, out.op("Gather", shifts, out.ints([index % _DRAWS])))
        wrapped = out.op("Sub", shifted, out.op("Floor", shifted))
        return out.op("Reshape", wrapped, out.op("Shape", like), allowzero=1)
