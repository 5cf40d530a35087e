"""The planner's errors on a file of published measurements."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Record, Workload

from ipu_bridge.planner.model_kinds import KINDS

Prediction = Mapping[str, Any]
Predictions = Mapping[str, Prediction]
Pair = tuple[Record, Prediction]
RECORDS_PATH = Path(__file__).with_name("measurements.json")
GROUPS = [*KINDS, *(f"training_{kind}" for kind in KINDS)]


def read_records(path: Path) -> list[Record]:
    document = json.loads(path.read_bytes())
    return document["records"] if isinstance(document, dict) else document


def workloads(records: Sequence[Record]) -> Iterator[Workload]:
    for index, record in enumerate(records):
        try:
            workload = Workload(record)
            workload.predict()
        except Exception as cause:  # one record, however odd, must not cost the others
            name = record.get("id", index) if isinstance(record, Mapping) else index
            print(f"Skipped {name}: {type(cause).__name__}: {cause}", file=sys.stderr)
        else:
            yield workload


def _errors(name: str, key: str, pairs: Iterable[Pair]) -> dict[str, float]:
    errors = [abs(p[key] / r["figures"][key] - 1) for r, p in pairs if r["figures"].get(key)]
    if not errors:
        return {}
    median, high = np.percentile(errors, [50, 90])
    return {f"{name}_records": len(errors), f"{name}_median": median, f"{name}_p90": high}


def _coverage(name: str, pairs: Iterable[Pair]) -> dict[str, float]:
    inside = [
        p["throughput_range"][0] <= measured <= p["throughput_range"][1]
        for r, p in pairs
        if (measured := r["figures"].get("throughput"))
    ]
    return {f"{name}_covered": np.mean(inside)} if inside else {}


def _verdicts(models: Sequence[Pair]) -> dict[str, float]:
    judged = [(r["figures"]["fits"], p) for r, p in models if r["figures"].get("fits") is not None]
    groups = {
        "fitting": [p["fits"] for fits, p in judged if fits],
        "not_fitting": [not p["fits"] for fits, p in judged if not fits],
        "borderline": [p["fits"] == fits for fits, p in judged if p["borderline"]],
        "clear": [p["fits"] == fits for fits, p in judged if not p["borderline"]],
    }
    found = {}
    for name, right in groups.items():
        if right:
            found |= {f"{name}_records": len(right), f"{name}_right": np.mean(right)}
    rates = [np.mean(groups[name]) for name in ("fitting", "not_fitting") if groups[name]]
    return found | ({"verdicts": np.mean(rates)} if rates else {})


def scores(records: Sequence[Record], predictions: Predictions) -> dict[str, float]:
    pairs = [
        (r, predictions[r["id"]])
        for r in records
        if r.get("id") in predictions and r.get("figures")
    ]
    operators = [(r, p) for r, p in pairs if "op" in r]
    models = [(r, p) for r, p in pairs if "op" not in r]
    trained = [(r, p) for r, p in models if p["kind"].startswith("training")]
    found = (
        _errors("cycles", "cycles", operators)
        | _errors("memory", "total_memory_bytes", operators)
        | _errors("tile", "max_tile_bytes", operators)
        | _errors("throughput", "throughput", (pair for pair in models if pair not in trained))
        | _errors("training", "throughput", trained)
        | _coverage("range", models)
        | _verdicts(models)
    )
    for group in GROUPS:
        members = [(r, p) for r, p in models if p["kind"] == group]
        found |= _errors(group, "throughput", members) | _coverage(group, members)
    return {name: round(float(value), 3) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs="?", default=RECORDS_PATH)
    parser.add_argument("--predict", action="store_true", help="print the predictions as JSON")
    arguments = parser.parse_args()
    records = read_records(arguments.records)
    predictions = {workload.record["id"]: workload.predict() for workload in workloads(records)}
    if arguments.predict:
        print(json.dumps(predictions, indent=1))
        return
    for name, value in scores(records, predictions).items():
        print(f"{name:<32} {value:g}" if name.endswith("records") else f"{name:<32} {value:.1%}")


if __name__ == "__main__":
    main()
