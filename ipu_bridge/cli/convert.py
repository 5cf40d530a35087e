"""Convert a model to standard ONNX, with its free dimensions kept."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from ipu_bridge.base.files import real_path
from ipu_bridge.cli import flags
from ipu_bridge.cli.progress import progress

if TYPE_CHECKING:
    import onnx_ir as ir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Paddle model's file, prefix or folder")
    flags.add_option(parser, "outputs")
    text = "the ONNX file to write; default: the model's name, in the working directory"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)


def run(arguments: argparse.Namespace) -> None:
    from ipu_bridge.executable.onnx_export import export_onnx
    from ipu_bridge.frontends import reading

    arguments.output = arguments.output or Path(f"{real_path(arguments.model).stem}.onnx")
    flags.check_files(arguments, is_export=True)
    with progress("Converting"):
        model = reading.read(arguments.model, ends=arguments.outputs, mapped=True)
        if arguments.outputs:
            _cut(model, arguments.outputs)
        export_onnx(model, arguments.output)
    written = str(arguments.output)
    print(json.dumps({"written": written}) if arguments.json else f"Wrote {written}.")


def _cut(model: ir.Model, names: list[str]) -> None:
    """The Paddle frontend has made the cut already, unless a name is an output's or unknown."""
    if names == [value.name for value in model.graph.outputs]:
        return
    from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

    from ipu_bridge.lowering.specialize import chosen_outputs

    chosen = chosen_outputs(model.graph, names)
    ShapeInferencePass(strict_mode=False)(model)  # an output needs a type
    model.graph.outputs[:] = chosen
    RemoveUnusedNodesPass()(model)
