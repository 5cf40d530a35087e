"""The flags that mirror the keyword arguments of `ipu_bridge.compile`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_bridge.cli.progress import progress
from ipu_bridge.cli.tensor_files import Tensors, read_tensors
from ipu_bridge.errors import OptionError
from ipu_bridge.options import DEVICES, PARTIALS, PRECISIONS, TARGET_NAMES, Options

if TYPE_CHECKING:
    from ipu_bridge.compilation import Compilation
    from ipu_bridge.model import Model


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an ONNX file, or a Paddle file, prefix or folder"
    )
    add_compile_flags(parser)


def add_compile_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compiling")

    def repeatable(flag: str, metavar: str, text: str, **more: Any) -> None:
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text, **more)

    repeatable("--shape", "NAME=1,3,640,640", "fix an input's free dimensions", type=_shape)
    repeatable("--constant-input", "NAME=FILE", "build an input's value into the graph")
    add_outputs(group)
    group.add_argument("--precision", choices=PRECISIONS, default="fp32")
    repeatable("--keep-fp32", "NAME", "a node or operator type that stays in float32")
    text = "the largest error of an output or layer, as a share of its largest value"
    group.add_argument("--tolerance", type=float, default=Options.tolerance, help=text)
    group.add_argument("--device", choices=DEVICES, default="auto")
    group.add_argument("--target", choices=TARGET_NAMES, default=Options.target)
    group.add_argument("--num-ipus", type=_count_or_auto, default="auto", metavar="N|auto")
    repeatable("--split-at", "LAYER", "begin the next IPU with this layer")
    group.add_argument("--batches-per-step", type=int, default=1, metavar="N")
    group.add_argument("--replicas", type=int, default=1, metavar="N")
    group.add_argument("--pipelining", action=argparse.BooleanOptionalAction, default=True)
    group.add_argument("--partials", choices=PARTIALS, default=Options.partials)
    share = Options.available_memory_proportion
    group.add_argument("--available-memory-proportion", type=float, default=share, metavar="SHARE")


def _count_or_auto(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_outputs(parser: argparse._ActionsContainer) -> None:
    text = "end the model at this tensor; repeat for several"
    parser.add_argument("--outputs", action="append", default=[], metavar="TENSOR", help=text)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    found = re.fullmatch(r"(.+)=[(\[]?([0-9,x ]*)[)\]]?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,640,640; got {text!r}")
    return found[1], tuple(map(int, re.findall("[0-9]+", found[2])))


def compilation(arguments: argparse.Namespace) -> Compilation:
    """Input files, where the command has them, are the sample that `--precision auto` needs."""
    from ipu_bridge.compilation import Compilation

    given = vars(arguments)
    options = Options.among(given)
    constants = read_tensors(arguments.constant_input)
    found = Compilation(arguments.model, options, dict(arguments.shape), None, constants)
    if options.precision == "auto" and "input" in given:
        found.use_examples(read_inputs(arguments, found.inputs), "--input")
    return found


def compiled(arguments: argparse.Namespace) -> Model:
    from ipu_bridge.compiler import model_of
    from ipu_bridge.runtime import devices

    with progress("Compiling"):
        device = devices.choose(arguments.device)
        return model_of(compilation(arguments), device)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    text = "an .npz of inputs by name, or an .npy for the named or else the next input"
    parser.add_argument("files", nargs="*", metavar="[NAME=]FILE", help=text)
    parser.add_argument(
        "-i", "--input", action="extend", nargs="+", default=[], metavar="FILE", help="the same"
    )


def read_inputs(arguments: argparse.Namespace, names: Iterable[str]) -> Tensors:
    return read_tensors([*arguments.files, *arguments.input], list(names))


def refuse_overwriting_model(arguments: argparse.Namespace) -> None:
    if arguments.output and arguments.output.resolve() == Path(arguments.model).resolve():
        raise OptionError(f"-o {arguments.output} would overwrite the model. Choose another name.")
