"""From a command's flags to a source, a request, an executable or a model."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING

from ipu_bridge.base.files import as_path
from ipu_bridge.base.options import Options
from ipu_bridge.cli import flags
from ipu_bridge.cli.progress import progress
from ipu_bridge.cli.tensor_files import read_tensors
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.contents import model_path
from ipu_bridge.frontends.preprocess import Preprocess

if TYPE_CHECKING:
    from ipu_bridge.api.model import Model
    from ipu_bridge.compiler.request import Request
    from ipu_bridge.executable.executable import Executable
    from ipu_bridge.frontends.source import Source
    from ipu_bridge.runtime.devices import Device
    from ipu_bridge.runtime.runner import Build


def is_executable(path: str) -> bool:
    from ipu_bridge.frontends.weightless import config_file

    return not config_file(path) and model_path(as_path(path)).suffix.lower() == ".ipub"


def is_generator(path: str) -> bool:
    from ipu_bridge.executable import archive

    return is_executable(path) and archive.holds_generator(model_path(as_path(path)))


def request(
    arguments: argparse.Namespace, path: str, with_examples: bool = False, weightless: bool = False
) -> tuple[Source, Request]:
    """Input files, where the command has them, are the sample that `--precision auto` needs."""
    from ipu_bridge.api.compiling import source_for
    from ipu_bridge.compiler.request import make_request

    options = flags.options(arguments)
    source = source_for(
        path, options, None, dict(arguments.shape), _preprocess(arguments), weightless
    )
    request_for = functools.partial(
        make_request,
        source,
        options,
        dict(arguments.shape),
        constant_inputs=read_tensors(arguments.constant_input),
        initial_state=read_tensors(arguments.initial_state),
        dump=arguments.dump,
        examples_option="--input",
    )
    found = request_for()
    if with_examples or (options.precision == "auto" and "input" in arguments):
        found = request_for(flags.read_inputs(arguments, found.batching.inputs))
    return source, found


def executable(
    arguments: argparse.Namespace, path: str, alone: bool = True
) -> tuple[Executable, Build | None]:
    """`alone` says that no source model was given beside it, which the flags could be for."""
    if not is_executable(path):
        from ipu_bridge.api.compiling import compile_known_shapes

        return compile_known_shapes(*request(arguments, path))
    from ipu_bridge.api.compiling import loaded_with

    options = flags.options(arguments)
    if alone:
        refuse_compile_flags(arguments, path)
    return loaded_with(path, options), None


def refuse_compile_flags(arguments: argparse.Namespace, path: str) -> None:
    options = flags.options(arguments)
    for_running = Options(
        popart_options=options.popart_options, engine_options=options.engine_options
    )
    given = (arguments.shape, arguments.constant_input, arguments.initial_state, arguments.dump)
    if any(given) or _preprocess(arguments) or options != for_running:
        raise OptionError(f"{path} is already compiled, so flags for compiling cannot change it.")


def device(arguments: argparse.Namespace) -> Device:
    from ipu_bridge.runtime import devices

    return devices.choose(arguments.device, arguments.timeout, arguments.cache_dir)


def model(arguments: argparse.Namespace, path: str, on: Device) -> Model:
    from ipu_bridge.api.model import Model

    with progress("Compiling"):
        compiled, build = executable(arguments, path)
        return Model(compiled, on, build)


def _preprocess(arguments: argparse.Namespace) -> Preprocess | None:
    names = ("mean", "std", "layout", "reverse_channels")
    fields = {"scale": arguments.preprocess, **{name: getattr(arguments, name) for name in names}}
    given = {name: value for name, value in fields.items() if value is not None}
    return Preprocess(**given) if given else None
