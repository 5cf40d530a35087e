"""The flags that mirror the keyword arguments of `ipu_bridge.compile`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_bridge.base.files import as_path, check_writable
from ipu_bridge.base.options import (
    DECLARATIONS,
    DEFAULT_TIMEOUT,
    DEVICES,
    KEYWORD_DEFAULTS,
    Options,
)
from ipu_bridge.base.overwriting import note_read, reserve_output
from ipu_bridge.cli.tensor_files import Tensors, name_and_path, read_tensors
from ipu_bridge.frontends.preprocess import LAYOUTS, SCALES

if TYPE_CHECKING:
    from ipu_bridge.interface.signature import TensorSpec


def add_model(parser: argparse.ArgumentParser, more_kinds: str = "") -> None:
    kinds = "an ONNX, TinyMaix or .ipub file, a Paddle file or prefix, or a folder with one model"
    parser.add_argument("model", metavar="MODEL", help=kinds + more_kinds)
    add_compile_flags(parser)


def add_compile_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compiling")

    def repeatable(flag: str, metavar: str, text: str, **more: Any) -> None:
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text, **more)

    repeatable("--shape", "NAME=1,3,640,640", "fix an input's free dimensions", type=_shape)
    repeatable("--constant-input", "NAME=FILE", "build an input's value into the graph")
    repeatable("--initial-state", "NAME=FILE", "the state's first value, in place of zeros")
    repeatable("--operators", "FILE.py|MODULE", "Python code that declares operators of your own")
    for name in DECLARATIONS:
        add_option(group, name)
    text = "write the graph after each pass there, and verify it"
    group.add_argument("--dump", type=Path, metavar="FOLDER", help=text)

    group = parser.add_argument_group("converting images on the device")
    group.add_argument(
        "--preprocess",
        choices=SCALES,
        help="take bytes, and map them to this range (write --preprocess=-1..1)",
    )
    for flag in ("--mean", "--std"):
        group.add_argument(flag, type=_numbers, metavar="X[,X,X]")
    group.add_argument("--layout", choices=LAYOUTS)
    group.add_argument("--reverse-channels", action="store_true", default=None)

    add_device_flags(parser)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument("--device", choices=DEVICES, default="auto")
    text = "how long to wait for busy IPUs"
    group.add_argument(
        "--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=text
    )
    group.add_argument("--cache-dir", metavar="FOLDER", help="where Poplar keeps what it compiled")


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


class _Named(argparse.Action):
    """Store a flag's value, and note that the flag was given."""

    def __call__(self, _: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.named = {*getattr(namespace, "named", ()), self.dest}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_option(parser: argparse._ActionsContainer, name: str) -> None:
    """The flag for a field of `Options`."""
    _, text, settings = DECLARATIONS[name]
    default = [] if settings.get("action") == "append" else KEYWORD_DEFAULTS[name]
    settings = {"action": _Named, **settings}
    parser.add_argument(flag_of(name), default=default, help=text, **settings)


def options(arguments: argparse.Namespace) -> Options:
    given = {name: getattr(arguments, name) for name in DECLARATIONS}
    tables = {name for name, default in vars(Options()).items() if isinstance(default, dict)}
    given.update((name, dict(given[name])) for name in tables)
    return Options(**given, named=frozenset(getattr(arguments, "named", ())))


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    found = re.fullmatch(r"(.+)=[(\[]?([0-9,x ]*)[)\]]?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,640,640; got {text!r}")
    return found[1], tuple(map(int, re.findall("[0-9]+", found[2])))


def add_inputs(parser: argparse.ArgumentParser) -> None:
    text = "an .npz of inputs by name, or an .npy or images for the named or else the next input"
    parser.add_argument("files", nargs="*", metavar="[NAME=]FILE", help=text)
    parser.add_argument(
        "-i", "--input", action="extend", nargs="+", default=[], metavar="FILE", help="the same"
    )


def read_inputs(arguments: argparse.Namespace, specs: Iterable[TensorSpec]) -> Tensors:
    return read_tensors([*arguments.files, *arguments.input], {spec.name: spec for spec in specs})


def check_files(arguments: argparse.Namespace, is_export: bool = False) -> None:
    """Before any work, see that the output can be written and that it is none of the inputs.

    The inputs are noted now because they are read only after compiling. A model's files are noted
    as they are read, which is before it.
    """
    for source in (*getattr(arguments, "files", ()), *getattr(arguments, "input", ())):
        note_read(name_and_path(source)[1], "the input")
    if output := getattr(arguments, "output", None):
        reserve_output(as_path(output))
        if is_export:  # large weights go beside it
            reserve_output(as_path(f"{output}.data"))
        check_writable(output)
