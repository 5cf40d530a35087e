"""Estimate whether a model fits, on how many IPUs, and how fast it runs."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ipu_bridge.cli import flags, opening
from ipu_bridge.cli.progress import progress
from ipu_bridge.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, "; or, without weights, a config.json of transformers or its folder")
    parser.add_argument("--html", dest="output", type=Path, metavar="FILE", help="write a web page")
    text = "find the largest batch that fits on --num-ipus, or on as many as one sample needs"
    parser.add_argument("--max-batch", action="store_true", help=text)
    text = "for a saved generator, the tokens that come before the first new one"
    parser.add_argument("--prompt-length", type=int, metavar="N", help=text)


def run(arguments: argparse.Namespace) -> None:
    from ipu_bridge.compiler.building import largest_report
    from ipu_bridge.executable.executable import MAIN
    from ipu_bridge.inspection.largest_batch import MAX_BATCH, largest_batch
    from ipu_bridge.inspection.optimizing import settle

    flags.check_files(arguments)
    if arguments.device == "offline":
        raise OptionError(
            "A report is an estimate. For Poplar's verdict, use `compile --device offline`."
        )
    if opening.is_generator(arguments.model):
        _report_on_generator(arguments)
        return
    if arguments.prompt_length is not None:
        raise OptionError("--prompt-length is for a file that `generate -o` saved.")
    if arguments.max_batch and arguments.optimize:
        raise OptionError("--max-batch and --optimize both choose the batch. Give one of them.")
    found = {}
    if opening.is_executable(arguments.model) and not arguments.max_batch:
        executable, _ = opening.executable(arguments, arguments.model)
        report = executable.entries[MAIN].variants[-1].report
    else:
        with progress("Planning"):
            source, request = opening.request(arguments, arguments.model, weightless=True)
            request = settle(source, request)
            if arguments.max_batch:
                found["max_batch"], report = largest_batch(source, request)
            else:
                report = largest_report(source, request)
    if arguments.output:
        report.to_html(arguments.output)
    if arguments.json:
        print(json.dumps(found | report.to_json()))
        return
    for batch in found.values():
        size = f"{batch} or more; the search ends there" if batch == MAX_BATCH else batch
        print(f"The largest batch estimated to fit is {size}.\n" if batch else "No batch fits.\n")
    print(report)


def _report_on_generator(arguments: argparse.Namespace) -> None:
    from ipu_bridge.generation import archive
    from ipu_bridge.generation.report import estimate

    opening.refuse_compile_flags(arguments, arguments.model)
    if arguments.max_batch:
        raise OptionError(f"{arguments.model} is already compiled, so its batch cannot change.")
    report = estimate(archive.load(arguments.model), arguments.prompt_length)
    if arguments.output:
        report.step.to_html(arguments.output)
    print(json.dumps(report.to_json()) if arguments.json else report)
