"""Run a model on inputs from .npy, .npz or image files."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipu_bridge.cli import flags, opening
from ipu_bridge.cli.progress import progress
from ipu_bridge.cli.tensor_files import check_output_path, write_tensors
from ipu_bridge.errors import OptionError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_inputs(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="an .npy or .npz to write"
    )


def run(arguments: argparse.Namespace) -> None:
    flags.check_files(arguments)
    model = opening.model(arguments, arguments.model, opening.device(arguments))
    inputs = flags.read_inputs(arguments, model.signature.inputs)
    if arguments.output:
        check_output_path(arguments.output, len(model.signature.outputs))
    with progress("Running"):
        outputs = {name: _as_tensor(name, y) for name, y in model.run(inputs).items()}
    if arguments.output:
        write_tensors(arguments.output, outputs)
    model.device.announce()
    if arguments.json:
        described = {name: _described(a, not arguments.output) for name, a in outputs.items()}
        print(json.dumps({"device": model.device.kind, "outputs": described}))
        return
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype} {array.shape}")
        if not arguments.output:
            print(np.array2string(array, precision=4, threshold=40, edgeitems=3))


def _as_tensor(name: str, result: Any) -> NDArray[Any]:
    if not isinstance(result, np.ndarray):
        raise OptionError(f"The output {name!r} is not a tensor. Choose others with --outputs.")
    return result.astype(str) if result.dtype == object else result


def _described(array: NDArray[Any], with_data: bool) -> dict[str, Any]:
    description: dict[str, Any] = {"dtype": str(array.dtype), "shape": array.shape}
    if with_data and array.dtype.kind == "U":
        description["data"] = array.tolist()
    elif with_data:
        data = array.astype(object)
        unwritable = ~np.isfinite(array)  # JSON has no numbers for them: "inf", "-inf", "nan"
        data[unwritable] = [str(item) for item in array[unwritable]]
        description["data"] = data.tolist()
    return description
