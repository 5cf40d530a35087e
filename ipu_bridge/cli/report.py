"""Estimate whether a model fits, on how many IPUs, and how fast it runs."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ipu_bridge.cli import flags, opening
from ipu_bridge.cli.progress import progress
from ipu_bridge.planner.largest_batch import MAX_BATCH


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--html", dest="output", type=Path, metavar="FILE", help="write a web page")
    text = "find the largest batch that fits on --num-ipus, or on as many as one sample needs"
    parser.add_argument("--max-batch", action="store_true", help=text)


def run(arguments: argparse.Namespace) -> None:
    flags.refuse_overwriting_model(arguments)
    found = {}
    if opening.is_executable(arguments.model) and not arguments.max_batch:
        report = opening.executable(arguments, arguments.model).report
    else:
        with progress("Planning"):
            compilation = opening.compilation(arguments, arguments.model)
            found = {"max_batch": compilation.fix_largest_batch()} if arguments.max_batch else {}
            compilation.settle_precision()
            report = compilation.lowered(compilation.required_shapes(), compilation.options).report
    if arguments.output:
        report.to_html(arguments.output)
    if arguments.json:
        print(json.dumps(found | report.to_json()))
        return
    for batch in found.values():
        size = f"{batch} or more; the search ends there" if batch == MAX_BATCH else batch
        print(f"The largest batch estimated to fit is {size}.\n" if batch else "No batch fits.\n")
    print(report)
