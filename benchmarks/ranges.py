"""How far from its estimate a throughput can be expected to lie, by kind of model.

Records of one family err alike, so a family counts as one observation. A kind starts from the
spread of all families, with the weight of one, and Student's t widens it while it has few.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from planner_accuracy import GROUPS
from scipy.stats import t

CONFIDENCE = 0.9


class Miss(NamedTuple):
    group: str
    family: str
    ratio: float  # measured over predicted, by a fit that left the family out


def ranges(misses: Iterable[Miss]) -> dict[str, float]:
    """For each group, its number of families and the factors that give its range's two ends."""
    errors: dict[tuple[str, str], list[float]] = {}
    for miss in misses:
        errors.setdefault((miss.group, miss.family), []).append(math.log(miss.ratio))
    pooled = np.mean([np.mean(np.square(family)) for family in errors.values()])
    found = {}
    for group in GROUPS:
        families = [np.array(family) for (of, _), family in errors.items() if of == group]
        found[f"{group}_families"] = len(families)
        width = t.ppf((1 + CONFIDENCE) / 2, len(families) + 2)
        for end, sign in (("low", -1), ("high", 1)):
            # Each side has its own spread, since a kind may err mostly one way.
            squares = [2 * np.mean(np.maximum(sign * family, 0) ** 2) for family in families]
            spread = math.sqrt(np.mean([pooled, *squares]))
            found[f"{group}_{end}"] = round(math.exp(sign * width * spread), 3)
    return found
