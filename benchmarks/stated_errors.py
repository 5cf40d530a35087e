"""Keep the planner's stated errors tied to the planner that they were measured on."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from planner_accuracy import GROUPS, RECORDS_PATH, Predictions

from ipu_bridge.base.files import written_atomically
from ipu_bridge.planner.constants import FITTED_PATH

BASIS_PATH = Path(__file__).with_name("measurements_predicted.json")
DOCUMENT_PATH = Path(__file__).parents[1] / "docs" / "planning.md"
COMPARED = ("cycles", "total_memory_bytes", "max_tile_bytes", "throughput")
_TABLES = re.compile(r"^\| Samples per second of .*?(?=\n\nWhat the data)", re.M | re.S)


def digest() -> str:
    """Of the records, the constants and the errors."""
    contents = [json.loads(path.read_bytes()) for path in (RECORDS_PATH, FITTED_PATH)]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def record_basis(predictions: Predictions) -> None:
    """Store what the planner predicts now, one record on each line."""
    lines = (
        f"{json.dumps(name)}: {json.dumps([float(f'{figures[key]:.4g}') for key in COMPARED])}"
        for name, figures in predictions.items()
    )
    head = f'{{"digest": "{digest()}", "columns": {json.dumps(COMPARED)}, "predictions": {{\n'
    with written_atomically(BASIS_PATH) as file:
        file.write((head + ",\n".join(lines) + "\n}}\n").encode())


def tables(errors: Mapping[str, float]) -> str:
    def row(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    def spread(name: str) -> list[str]:
        if f"{name}_records" not in errors:
            return ["0", "", ""]
        shares = (f"{errors[f'{name}_{part}']:.0%}" for part in ("median", "p90"))
        return [f"{errors[f'{name}_records']:.0f}", *shares]

    def speed(group: str) -> str:
        factors = f"{errors[f'{group}_low']:.2f} to {errors[f'{group}_high']:.2f}"
        covered = f"{errors[f'{group}_covered']:.0%}" if f"{group}_covered" in errors else ""
        title = group.replace("training_", "training, ").capitalize()
        return row(title, f"{errors[f'{group}_families']:.0f}", *spread(group), factors, covered)

    def verdicts(title: str, name: str) -> str:
        return row(title, f"{errors[f'{name}_records']:.0f}", f"{errors[f'{name}_right']:.0%}")

    columns = ("Records", "Median error", "90th percentile")
    return "\n".join(
        [
            row(
                "Samples per second of", "Families", *columns, "Range, times the estimate", "In it"
            ),
            "|---" * 7 + "|",
            *map(speed, GROUPS),
            row("All", *[""] * 5, f"{errors['range_covered']:.0%}"),
            "",
            row("One operator's", *columns),
            "|---" * 4 + "|",
            row("Cycles", *spread("cycles")),
            row("Total memory", *spread("memory")),
            row("Fullest tile, with gaps", *spread("tile")),
            "",
            row("Verdicts on", "Records", "Right"),
            "|---" * 3 + "|",
            verdicts("Models that fit", "fitting"),
            verdicts("Models that do not", "not_fitting"),
            verdicts("Those called borderline", "borderline"),
            verdicts("The others", "clear"),
        ]
    )


def rewrite_documents(errors: Mapping[str, float]) -> None:
    text = _TABLES.sub(tables(errors), DOCUMENT_PATH.read_text(encoding="utf-8"))
    with written_atomically(DOCUMENT_PATH) as file:
        file.write(text.encode())
