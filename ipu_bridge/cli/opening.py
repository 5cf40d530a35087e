"""From a command's flags to a compilation or a model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ipu_bridge.base.options import Options
from ipu_bridge.cli import flags
from ipu_bridge.cli.progress import progress
from ipu_bridge.cli.tensor_files import read_tensors
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.preprocess import Preprocess

if TYPE_CHECKING:
    from ipu_bridge.compilation import Compilation
    from ipu_bridge.executable.executable import Executable
    from ipu_bridge.model import Model
    from ipu_bridge.runtime.devices import Device


def is_executable(path: str) -> bool:
    return path.lower().endswith(".ipub")


def compilation(arguments: argparse.Namespace, path: str) -> Compilation:
    """Input files, where the command has them, are the sample that `--precision auto` needs."""
    from ipu_bridge.compilation import Compilation

    options = Options.among(vars(arguments))
    constants = read_tensors(arguments.constant_input)
    found = Compilation(
        path, options, dict(arguments.shape), None, constants, _preprocess(arguments)
    )
    if options.precision == "auto" and "input" in arguments:
        found.use_examples(flags.read_inputs(arguments, found.inputs.values()), "--input")
    return found


def executable(arguments: argparse.Namespace, path: str, alone: bool = True) -> Executable:
    """`alone` says that no source model was given beside it, which the flags could be for."""
    from ipu_bridge.executable import archive

    given = arguments.shape or arguments.constant_input or _preprocess(arguments)
    if alone and (given or Options.among(vars(arguments)) != Options()):
        raise OptionError(f"{path} is already compiled, so flags for compiling cannot change it.")
    return archive.load(path)


def device(arguments: argparse.Namespace) -> Device:
    from ipu_bridge.runtime import devices

    return devices.choose(arguments.device, arguments.timeout, arguments.cache_dir)


def source(
    arguments: argparse.Namespace, path: str, alone: bool = True
) -> Compilation | Executable:
    return (
        executable(arguments, path, alone) if is_executable(path) else compilation(arguments, path)
    )


def model(arguments: argparse.Namespace, path: str, on: Device) -> Model:
    from ipu_bridge.compiler import model_of

    with progress("Compiling"):
        return model_of(source(arguments, path), on)


def _preprocess(arguments: argparse.Namespace) -> Preprocess | None:
    names = ("mean", "std", "layout", "reverse_channels")
    fields = {"scale": arguments.preprocess, **{name: getattr(arguments, name) for name in names}}
    given = {name: value for name, value in fields.items() if value is not None}
    return Preprocess(**given) if given else None
