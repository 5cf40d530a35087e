"""Fit the planner's constants to published measurements, and cross-validate them by family.

Once the planner has chosen how to split each product, times and sizes are linear in the constants.
So the fit linearises the planner, solves, and repeats. Each fold is solved on the last
linearisation without its family, and that family is then predicted by the planner itself.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from planner_accuracy import read_records, scores, workloads
from scipy.optimize import least_squares
from workloads import Workload

from ipu_bridge.planner.constants import FITTED_PATH, Constants
from ipu_bridge.planner.targets import TARGETS

START = np.array(Constants())
ROUNDS = 5
DAMPING = 0.3  # a full step overshoots, since the chosen splits change on the way
OUTLIER = 0.02  # errors beyond this count linearly
PRIOR = 0.08  # holds a constant that a fold has no data for
RARITY = 4  # about this many models fit for each that does not, and both kinds matter alike
MARGIN = 0.03  # by which a verdict should be right


class Observation(NamedTuple):
    workload: Workload
    key: str
    measured: float
    weight: float
    side: int = 0  # 1 if `measured` is only an upper bound, -1 if a lower


def observations(workload: Workload, weight: float) -> list[Observation]:
    figures, found = workload.record["figures"], []
    for key in ("cycles", "total_memory_bytes", "latency_ms", "throughput"):
        if key in figures:
            found.append(Observation(workload, key, figures[key], weight))
    if "memory_bytes" in figures:  # an upper bound: profiles may have outlining switched off
        code = sum(size for part, size in figures["memory_bytes"].items() if part != "variables")
        found.append(Observation(workload, "code_bytes", code, weight, side=1))
    if "model" in workload.record and "fits" in figures:
        side = 1 if figures["fits"] else -1
        limit = TARGETS[workload.record["target"]].tile_bytes * (1 - side * MARGIN)
        found.append(
            Observation(workload, "max_tile_bytes", limit, 1 if figures["fits"] else RARITY, side)
        )
    if "oom_tile_bytes" in figures:
        found.append(Observation(workload, "max_tile_bytes", figures["oom_tile_bytes"], 1))
    return found


def ratios(seen: Sequence[Observation], values: np.ndarray) -> np.ndarray:
    """Predicted over measured; throughput is inverted, to be linear too."""
    constants = Constants(*values.tolist())
    predicted = {w: w.predict(constants) for w in dict.fromkeys(o.workload for o in seen)}
    return np.array(
        [
            (predicted[o.workload][o.key] / o.measured) ** (-1 if o.key == "throughput" else 1)
            for o in seen
        ]
    )


class Linearised:
    def __init__(self, seen: Sequence[Observation], at: np.ndarray) -> None:
        self._seen, self._at, self._ratios = seen, at, ratios(seen, at)
        nudged = (ratios(seen, at + step) for step in np.diag(at * 0.05))
        self._slopes = np.array(
            [(r - self._ratios) / (x * 0.05) for r, x in zip(nudged, at, strict=True)]
        ).T

        # Sizes do depend on which split is fastest, but must not be what decides the speeds.
        is_size = np.array([o.key.endswith("bytes") for o in seen])
        self._slopes[is_size, : Constants._fields.index("code_per_kind")] = 0

    def solve(self, without: str = "") -> np.ndarray:
        weights = np.array(
            [o.weight * (o.workload.record["family"] != without) for o in self._seen]
        )
        sides = np.array([o.side for o in self._seen])

        def residuals(logarithms: np.ndarray) -> np.ndarray:
            linear = self._ratios + self._slopes @ (START * np.exp(logarithms) - self._at)
            errors = np.log(np.maximum(linear, 1e-3))
            errors[errors * sides < 0] = 0
            robust = errors / (1 + (errors / OUTLIER) ** 2) ** 0.25
            return np.concatenate([robust * np.sqrt(weights), logarithms * PRIOR])

        return START * np.exp(least_squares(residuals, np.zeros(len(START))).x)


def fit(built: Sequence[Workload]) -> tuple[Constants, dict[str, Mapping[str, Any]]]:
    """The constants from all records, and each record's prediction from the other families."""
    # One model at forty batch sizes is not forty models.
    sizes = Counter(w.record["family"] for w in built)
    weights = {
        w: min(1, 4 / sizes[w.record["family"]]) if "model" in w.record else 1 for w in built
    }
    seen, values = [o for w in built for o in observations(w, weights[w])], START
    for _ in range(ROUNDS):
        linearised = Linearised(seen, values)
        values = values**DAMPING * linearised.solve() ** (1 - DAMPING)
    folds = {family: Constants(*linearised.solve(family).tolist()) for family in sizes}
    held_out = {w.record["id"]: w.predict(folds[w.record["family"]]) for w in built}
    return Constants(*(float(f"{value:.4g}") for value in values)), held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    records = read_records(parser.parse_args().records)
    constants, held_out = fit(list(workloads(records)))
    fitted = json.dumps(
        {"constants": constants._asdict(), "errors": scores(records, held_out)}, indent=1
    )
    FITTED_PATH.write_text(fitted + "\n")
    print(fitted)


if __name__ == "__main__":
    main()
