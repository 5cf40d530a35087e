"""Lower a model to the graph that PopART accepts."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ipu_bridge.cli import flags, opening


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_inputs(parser)
    text = "an .ipub or ONNX file to write; without it the model is only checked"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)


def run(arguments: argparse.Namespace) -> None:
    from ipu_bridge.runtime.devices import SIMULATOR

    is_export = not str(arguments.output).lower().endswith(".ipub")
    flags.check_files(arguments, is_export)
    # Nothing runs, so the simulator will do for any target, unless Poplar is to compile too.
    is_offline = arguments.device == "offline"
    device = opening.device(arguments) if is_offline else SIMULATOR
    model = opening.model(arguments, arguments.model, device)
    signature = model.signature
    if model._variant is None:
        signature.require_static_inputs()
    if arguments.output:
        write = model.export_onnx if is_export else model.save
        write(arguments.output)
    if arguments.json:
        written = arguments.output and str(arguments.output)
        print(json.dumps({**signature.to_json(), "keep_fp32": model.keep_fp32, "written": written}))
    else:
        print(signature)
        if arguments.precision == "auto":
            print(f"In float32: {', '.join(model.keep_fp32) or 'nothing'}")
        if is_offline:
            print("Poplar compiled it, and it fits.")
        print(f"Wrote {arguments.output}." if arguments.output else "Compiled. Add -o to save it.")
