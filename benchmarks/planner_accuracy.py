"""The planner's errors on a file of published measurements."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Record, Workload

Predictions = Mapping[str, Mapping[str, Any]]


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


def scores(records: Sequence[Record], predictions: Predictions) -> dict[str, float]:
    pairs = [
        (r, predictions[r["id"]])
        for r in records
        if r.get("id") in predictions and r.get("figures")
    ]
    groups = {
        "cycles": ("cycles", lambda r: "op" in r),
        "memory": ("total_memory_bytes", lambda r: "op" in r),
        "tile": ("max_tile_bytes", lambda r: "op" in r),
        "throughput": ("throughput", lambda r: r.get("phase", "inference") == "inference"),
        "training": ("throughput", lambda r: r.get("phase") == "training"),
    }
    found = {}
    for name, (key, belongs) in groups.items():
        errors = [
            abs(p[key] / r["figures"][key] - 1)
            for r, p in pairs
            if belongs(r) and r["figures"].get(key)
        ]
        if errors:
            median, high = np.percentile(errors, [50, 90])
            found |= {f"{name}_records": len(errors), f"{name}_median": median, f"{name}_p90": high}
    rates = {}
    for name, fits in (("fitting", True), ("not_fitting", False)):
        right = [
            p["fits"] == fits for r, p in pairs if "model" in r and r["figures"].get("fits") is fits
        ]
        if right:
            rates[f"{name}_right"] = np.mean(right)
            found[f"{name}_records"] = len(right)
    verdicts = {"verdicts": np.mean(list(rates.values()))} if rates else {}
    return {name: round(float(value), 3) for name, value in (found | rates | verdicts).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("--predict", action="store_true", help="print the predictions as JSON")
    arguments = parser.parse_args()
    records = read_records(arguments.records)
    predictions = {workload.record["id"]: workload.predict() for workload in workloads(records)}
    if arguments.predict:
        print(json.dumps(predictions, indent=1))
        return
    for name, value in scores(records, predictions).items():
        print(f"{name:<22} {value:g}" if name.endswith("records") else f"{name:<22} {value:.1%}")


if __name__ == "__main__":
    main()
