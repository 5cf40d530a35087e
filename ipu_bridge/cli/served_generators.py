"""Tell which of the models given to `serve` are generators, and open them."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ipu_bridge.base.files import as_path
from ipu_bridge.base.options import DECLARATIONS, Options
from ipu_bridge.cli import flags, generate, opening
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.contents import MODEL_SUFFIXES

if TYPE_CHECKING:
    from ipu_bridge.generation.generator import Generator

_OWN_FLAGS = ("max_length", "chunk_size", "tokenizer")
_TENSOR_FLAGS = (
    "shape", "constant_input", "initial_state", "dump", "preprocess", "mean", "std", "layout",
    "reverse_channels",
)  # fmt: skip
_FILE_SUFFIXES = (*MODEL_SUFFIXES, ".json", ".pdmodel", ".pdiparams")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "For a model of transformers. --batch-size is the texts that run at once."
    group = parser.add_argument_group("compiling a generator", text)
    for name in ("max_length", "chunk_size"):
        group.add_argument(flags.flag_of(name), type=int, metavar="N", help=generate.SIZES[name])
    group.add_argument("--tokenizer", metavar="NAME|FOLDER", help="by default the model's own")


def is_generator(path: str) -> bool:
    return _is_source(path) or opening.is_generator(path)


def check_flags(arguments: argparse.Namespace, paths: Collection[str]) -> None:
    """Refuse a flag for compiling that none of the models would take."""
    sources = [path for path in paths if _is_source(path)]
    if not sources and (given := generate.given(arguments, _OWN_FLAGS)):
        raise OptionError(
            f"Only a model of transformers takes {_listed(given)}, as a folder or as OWNER/NAME on "
            "the Hub. A saved generator is already compiled."
        )
    if any(path not in sources and not opening.is_executable(path) for path in paths):
        return  # a tensor model takes them
    if not sources:
        opening.refuse_compile_flags(arguments, next(iter(paths)))
        return
    taken = {"batch_size", *generate.COMPILING_OPTIONS, *generate.RUNNING_OPTIONS}
    others = [name for name in _changed_options(arguments) if name not in taken]
    if others := others + [name for name in _TENSOR_FLAGS if getattr(arguments, name)]:
        raise OptionError(f"{sources[0]} is a generator, which does not take {_listed(others)}.")


def open_generator(arguments: argparse.Namespace, path: str) -> Generator:
    compiling: dict[str, Any] = {}
    if _is_source(path):
        named = [x for x in _changed_options(arguments) if x in generate.COMPILING_OPTIONS]
        compiling = generate.given(arguments, (*_OWN_FLAGS, "batch_size", *named))
    opening.device(arguments).announce()  # now, so that it does not break into the status line
    return generate.open_generator(arguments, path, compiling)


def _changed_options(arguments: argparse.Namespace) -> list[str]:
    options, defaults = flags.options(arguments), Options()
    return [name for name in DECLARATIONS if getattr(options, name) != getattr(defaults, name)]


def _is_source(path: str) -> bool:
    """A folder of transformers, or a name on the Hub. A mistyped path is not sent there."""
    from ipu_bridge.frontends.weightless import config_file

    local = as_path(path)
    if local.is_dir():
        return config_file(path) is not None
    could_be_file = local.parent.is_dir() or local.suffix.lower() in _FILE_SUFFIXES
    return bool(_HUB_NAME.fullmatch(path)) and not could_be_file


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(flags.flag_of, names))
