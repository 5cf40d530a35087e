"""Lower a model to the graph that PopART accepts."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ipu_bridge.cli import flags
from ipu_bridge.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_inputs(parser)
    text = "the ONNX file to write; without it the model is only checked"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)


def run(arguments: argparse.Namespace) -> None:
    flags.refuse_overwriting_model(arguments)
    model = flags.compiled(arguments)
    signature = model.signature
    if free := [spec for spec in signature.inputs if not spec.is_static]:
        wanted = " ".join(f"--shape {spec.name}=..." for spec in free)
        raise OptionError(f"Inputs have free dimensions: {', '.join(map(str, free))}. Add {wanted}")
    if arguments.output:
        model.export_onnx(arguments.output)
    if arguments.json:
        written = arguments.output and str(arguments.output)
        print(json.dumps({**signature.to_json(), "keep_fp32": model.keep_fp32, "written": written}))
    else:
        print(signature)
        if arguments.precision == "auto":
            print(f"In float32: {', '.join(model.keep_fp32) or 'nothing'}")
        print(f"Wrote {arguments.output}." if arguments.output else "Compiled. Add -o to save it.")
