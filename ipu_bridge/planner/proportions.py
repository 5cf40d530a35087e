"""Choose the share of a tile that the temporaries of an IPU's products may take."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

from ipu_bridge.planner.constants import Constants
from ipu_bridge.planner.costs import CostModel
from ipu_bridge.planner.products import Machine
from ipu_bridge.planner.stages import Stage

POPLARS_DEFAULT = 0.6
_SEARCHED = (POPLARS_DEFAULT, 0.45, 0.3, 0.2, 0.15, 0.1, 0.07, 0.05, 0.04, 0.03, 0.02, 0.01)
_NEGLIGIBLE = 1.02  # of memory, where a stage does not fit anyway


def first_that(holds: Callable[[float], bool], shares: Sequence[float]) -> float:
    """The first of these falling shares for which something holds, or else the last."""
    if len(shares) == 1 or holds(shares[0]):
        return shares[0]
    return shares[bisect.bisect(shares, False, 1, len(shares) - 1, key=holds)]


class Proportions:
    """The proportions that the user allows, and a cost model for each."""

    def __init__(
        self, given: float | str | tuple[float, ...], machine: Machine, constants: Constants
    ) -> None:
        self._machine, self._constants = machine, constants
        self._models: dict[float, CostModel] = {}
        self.by_ipu = given if isinstance(given, tuple) else ()
        listed = _SEARCHED if isinstance(given, str) else self.by_ipu or (given,)
        self.allowed: list[float] = sorted(set(listed), reverse=True)  # type: ignore[arg-type]

    def model(self, share: float) -> CostModel:
        if share not in self._models:
            machine = self._machine._replace(memory_proportion=share)
            self._models[share] = CostModel(machine, self._constants)
        return self._models[share]

    def fullness(self, stage: Stage, share: float) -> float:
        """The need of a stage's fullest tile, as a share of the tile."""
        peak = stage.estimate(self.model(share)).tile_bytes.max(initial=0)
        return float(peak / self._machine.target.tile_bytes)

    def fullest(self, stages: Sequence[Stage], share: float) -> float:
        """Over all stages at one proportion, unless the user gave each its own."""
        return max(map(self.fullness, stages, self.by_ipu or [share] * len(stages)))

    def choose(self, stages: Sequence[Stage]) -> list[float]:
        """For each stage, the largest proportion that fits, since a lower one costs cycles."""
        return list(self.by_ipu[: len(stages)] or map(self._largest_for, stages))

    def slowdown(self, stages: Sequence[Stage]) -> float:
        """The cycles at the chosen proportions, over those at the largest allowed."""
        roomy = self.model(self.allowed[0])
        chosen = map(Stage.estimate, stages, map(self.model, self.choose(stages)))
        unhindered = sum(stage.estimate(roomy).cycles for stage in stages)
        return sum(estimate.cycles for estimate in chosen) / max(unhindered, 1)

    def _largest_for(self, stage: Stage) -> float:
        if len(self.allowed) == 1 or self.fullness(stage, self.allowed[0]) <= 1:
            return self.allowed[0]
        least = self.fullness(stage, self.allowed[-1])
        limit = 1 if least <= 1 else least * _NEGLIGIBLE
        return first_that(lambda share: self.fullness(stage, share) <= limit, self.allowed)
