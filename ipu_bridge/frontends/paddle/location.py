"""Find a saved model's two files, from either of them or their prefix."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ipu_bridge.errors import FileError

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # Paddle 3's first, where a model was saved in both
_OLD_PROGRAM, _OLD_WEIGHTS = "__model__", "__params__"
_PIR_HEAD = re.compile(rb'\s*\{\s*"(base_code|program)"')


class ModelFiles(NamedTuple):
    program: Path
    weights: Path  # it need not exist: a model without parameters has none


def locate(path: Path) -> ModelFiles | None:
    """None if `path` does not look like a Paddle model."""
    if path.name in (_OLD_PROGRAM, _OLD_WEIGHTS):
        return ModelFiles(path.with_name(_OLD_PROGRAM), path.with_name(_OLD_WEIGHTS))
    if path.suffix in _PROGRAM_SUFFIXES and path.exists():
        return ModelFiles(path, path.with_suffix(".pdiparams"))
    if path.suffix == ".pdparams":
        raise FileError(
            f"{path} holds a layer's state but no program. Load it into the layer and compile "
            "that, or save the layer with paddle.jit.save."
        )
    if path.suffix == ".pdiparams":
        if found := _with_prefix(path.with_suffix("")):
            return found
        raise FileError(
            f"{path} has no program beside it: {path.stem}.json or {path.stem}.pdmodel."
        )
    return None if path.exists() else _with_prefix(path)


def _with_prefix(prefix: Path) -> ModelFiles | None:
    for suffix in _PROGRAM_SUFFIXES:
        program = Path(f"{prefix}{suffix}")
        if program.is_file() and (_is_program(program) or not Path(f"{prefix}.pdmodel").exists()):
            return ModelFiles(program, Path(f"{prefix}.pdiparams"))
    return None


def programs_in(folder: Path) -> list[Path]:
    """One program for each model in the folder."""
    by_stem: dict[str, Path] = {}
    for path in filter(_is_program, sorted(folder.iterdir())):
        by_stem.setdefault(path.stem, path)
    return list(by_stem.values())


def _is_program(path: Path) -> bool:
    """Model folders hold other JSON too, and archives from a Mac add `._` twins."""
    if path.name.startswith("._") or not path.is_file():
        return False
    if path.suffix != ".json":
        return path.suffix == ".pdmodel" or path.name == _OLD_PROGRAM
    if path.with_suffix(".pdiparams").exists() and not path.with_suffix(".pdmodel").exists():
        return True
    with path.open("rb") as file:
        return _PIR_HEAD.match(file.read(256)) is not None
