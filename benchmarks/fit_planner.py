"""Fit the planner's constants to published measurements, and cross-validate them by family.

Once the planner has chosen how to split each product, times and sizes are linear in the constants.
So the fit linearises the planner, solves, and repeats. Each fold is solved on the last
linearisation without its family, and that family is then predicted by the planner itself.

This rewrites the constants, the stated errors, and their tables in the documents.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import stated_errors
from planner_accuracy import RECORDS_PATH, Predictions, read_records, scores, workloads
from ranges import Miss, ranges
from scipy.optimize import least_squares
from workloads import Workload

from ipu_bridge.base.files import written_atomically
from ipu_bridge.planner.constants import FITTED_PATH, Constants
from ipu_bridge.planner.targets import TARGETS

START = np.array(Constants())
ROUNDS = 2
STEPS = 3  # in a round, on the same slopes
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
        self._seen = seen
        self.move_to(at)
        nudged = (ratios(seen, at + step) for step in np.diag(at * 0.05))
        self._slopes = np.array(
            [(r - self._ratios) / (x * 0.05) for r, x in zip(nudged, at, strict=True)]
        ).T

        # Sizes do depend on which split is fastest, but must not be what decides the speeds.
        is_size = np.array([o.key.endswith("bytes") for o in seen])
        self._slopes[is_size, : Constants._fields.index("code_per_kind")] = 0

    def move_to(self, at: np.ndarray) -> None:
        """The slopes are kept, since they cost most and change little."""
        self._at, self._ratios = at, ratios(self._seen, at)

    def solve(self, without: Collection[str] = ()) -> np.ndarray:
        weights = np.array(
            [o.weight * (o.workload.record["family"] not in without) for o in self._seen]
        )
        sides = np.array([o.side for o in self._seen])

        def linear(logarithms: np.ndarray) -> np.ndarray:
            change = self._slopes @ (START * np.exp(logarithms) - self._at)
            return np.maximum(self._ratios + change, 1e-3)

        def jacobian(logarithms: np.ndarray) -> np.ndarray:
            found = linear(logarithms)
            squares = (np.log(found) / OUTLIER) ** 2
            rows = (1 + squares / 2) / (1 + squares) ** 1.25 / found * np.sqrt(weights)
            rows[np.log(found) * sides < 0] = 0
            slopes = rows[:, None] * self._slopes * START * np.exp(logarithms)
            return np.vstack([slopes, np.eye(len(START)) * PRIOR])

        def residuals(logarithms: np.ndarray) -> np.ndarray:
            errors = np.log(linear(logarithms))
            errors[errors * sides < 0] = 0
            robust = errors / (1 + (errors / OUTLIER) ** 2) ** 0.25
            return np.concatenate([robust * np.sqrt(weights), logarithms * PRIOR])

        return START * np.exp(least_squares(residuals, np.zeros(len(START)), jacobian).x)


class Folds:
    """Predictions from fits that leave families out."""

    def __init__(self, built: Sequence[Workload], linearised: Linearised) -> None:
        self._built = built
        self._solve = functools.cache(
            lambda without: Constants(*linearised.solve(without).tolist())
        )

    def misses(self, *without: str) -> Iterator[Miss]:
        """The error of each model's throughput, with its own family left out as well."""
        for workload in self._built:
            record = workload.record
            measured = record["figures"].get("throughput")
            if measured and "model" in record and record["family"] not in without:
                found = workload.predict(self._solve(frozenset({record["family"], *without})))
                yield Miss(found["kind"], record["family"], measured / found["throughput"])

    def predictions(self) -> Predictions:
        """Neither the constants nor the range of a record have seen its family."""
        ranges_without = functools.cache(lambda family: ranges(self.misses(family)))
        found = {}
        for workload in self._built:
            record = workload.record
            figures = workload.predict(self._solve(frozenset({record["family"]})))
            if "model" in record and "throughput" in record["figures"]:
                factors = ranges_without(record["family"])
                figures["throughput_range"] = [
                    figures["throughput"] * factors[f"{figures['kind']}_{end}"]
                    for end in ("low", "high")
                ]
            found[record["id"]] = figures
        return found


def fit(built: Sequence[Workload]) -> tuple[Constants, Folds]:
    # One model at forty batch sizes is not forty models.
    sizes = Counter(w.record["family"] for w in built)
    weights = {
        w: min(1, 4 / sizes[w.record["family"]]) if "model" in w.record else 1 for w in built
    }
    seen, values = [o for w in built for o in observations(w, weights[w])], START
    for _ in range(ROUNDS):
        linearised = Linearised(seen, values)
        for _ in range(STEPS):
            values = values**DAMPING * linearised.solve() ** (1 - DAMPING)
            linearised.move_to(values)
    return Constants(*(float(f"{value:.4g}") for value in values)), Folds(built, linearised)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    records = read_records(RECORDS_PATH)
    built = list(workloads(records))
    constants, folds = fit(built)
    errors = scores(records, folds.predictions()) | ranges(folds.misses())
    fitted = json.dumps({"constants": constants._asdict(), "errors": errors}, indent=1)
    with written_atomically(FITTED_PATH) as file:
        file.write(f"{fitted}\n".encode())
    stated_errors.record_basis({w.record["id"]: w.predict(constants) for w in built})
    stated_errors.rewrite_documents(errors)
    print(fitted)


if __name__ == "__main__":
    main()
