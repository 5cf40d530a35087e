"""The planner's errors on a file of published measurements."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from architectures import Unbuildable
from workloads import Record, Workload

import ipu_bridge

Predictions = Mapping[str, Mapping[str, Any]]


def read_records(path: Path) -> list[Record]:
    document = json.loads(path.read_bytes())
    return document["records"] if isinstance(document, dict) else document


def workloads(records: Sequence[Record]) -> Iterator[Workload]:
    for record in records:
        try:
            yield Workload(record)
        except (Unbuildable, ipu_bridge.Error) as cause:
            print(f"Skipped {record['id']}: {cause}", file=sys.stderr)


def scores(records: Sequence[Record], predictions: Predictions) -> dict[str, float]:
    pairs = [(r, predictions[r["id"]]) for r in records if r["id"] in predictions]
    groups = {
        "cycles": ("cycles", lambda r: "op" in r),
        "memory": ("total_memory_bytes", lambda r: "op" in r),
        "tile": ("max_tile_bytes", lambda r: "op" in r),
        "throughput": ("throughput", lambda r: r["phase"] == "inference"),
        "training": ("throughput", lambda r: r["phase"] == "training"),
    }
    found = {}
    for name, (key, belongs) in groups.items():
        errors = [
            abs(p[key] / r["figures"][key] - 1)
            for r, p in pairs
            if belongs(r) and key in r["figures"]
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
