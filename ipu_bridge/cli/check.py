"""Compare with the source model layer by layer; name the first that overflows or drifts."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ipu_bridge.cli import flags, opening
from ipu_bridge.cli.progress import progress
from ipu_bridge.errors import printable

if TYPE_CHECKING:
    from ipu_bridge.inspection.check import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_inputs(parser)
    parser.add_argument("--all", action="store_true", help="list every layer")
    parser.set_defaults(precision="fp16")


def run(arguments: argparse.Namespace) -> int:
    from ipu_bridge.inspection.check import check

    flags.check_files(arguments)
    with progress("Checking"):
        source, request = opening.request(arguments, arguments.model, with_examples=True)
        device = opening.device(arguments)
        rows, reference = check(source, request, device)
        unrounded = None
        if arguments.weights != "float":
            unrounded, _ = check(source, request.with_options(weights="float"), device)
    faults = [row for row in rows if row.status != "ok"]
    if arguments.json:
        layers = [
            dataclasses.asdict(row) | {"error": row.error if math.isfinite(row.error) else None}
            for row in rows
        ]
        first = layers[rows.index(faults[0])] if faults else None
        found = {"ok": not faults, "first": first, "reference": reference, "layers": layers}
        if unrounded is not None:
            found["ok_with_float_weights"] = all(row.status == "ok" for row in unrounded)
        print(json.dumps(found))
        return int(bool(faults))
    print(f"Compared {len(rows)} layers with {reference}.")
    for row in rows if arguments.all else ():
        layer = printable(f"{row.op_type} {row.layer}")
        print(f"{row.status:<10} {row.error:9.2e} {row.largest:10.4g}  {layer}")
    if not rows:
        print("No layer on the device could be compared, so this shows nothing.")
        return 0
    if unrounded:
        rounded, plain = (max(row.error for row in each) for each in (rows, unrounded))
        print(
            f"The largest error is {rounded:.2g} with {arguments.weights} weights, and {plain:.2g} "
            "with float weights."
        )
    if not faults:
        worst = max(row.error for row in rows)
        print(f"All are within {arguments.tolerance:g}; the largest error is {worst:.2g}.")
        return 0
    first_overflow = next((row for row in faults if row.status == "overflows"), faults[0])
    for row in dict.fromkeys([faults[0], first_overflow]):
        print(
            f"The first layer that {row.status} is {row.op_type} {row.layer!r} (tensor "
            f"{row.tensor!r}): error {row.error:.2g}, values up to {row.largest:.4g}."
        )
    print(f"{len(faults)} layers are off. {_advice(arguments.weights, unrounded)}")
    return 1


def _advice(weights: str, unrounded: Sequence[Comparison] | None) -> str:
    """`unrounded` is the comparison with float weights, if the model has others."""
    for_half = "--precision auto finds the ones to keep in float32."
    if unrounded is None:
        return for_half
    more_bits = "--weights int8 is closer, and " if weights == "int4" else ""
    for_weights = f"{more_bits}--keep-fp32 spares a layer's weights."
    if off := sum(row.status != "ok" for row in unrounded):
        return f"With float weights {off} are, and {for_half} For the others, {for_weights}"
    return f"With float weights none is, so the cause is --weights {weights}: {for_weights}"
