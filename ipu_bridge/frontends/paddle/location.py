"""Find a saved model's program and weights, from either file, their prefix or their folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ipu_bridge.errors import FileError

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # Paddle 3's first, where a model was saved in both
_OLD_PROGRAM, _OLD_WEIGHTS = "__model__", "__params__"

# Paddle's files have no signature, but each kind always starts alike.
_HEAD_BYTES = 256
_PIR_HEAD = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(base_code|program)"')
# The length of the first block, its index 0, and the tag of its parent's index.
_LEGACY_HEAD = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10")
# Two versions and a count of LoD levels, all 0, then a description's length and its first tag.
_WEIGHTS_HEAD = re.compile(rb"\x00{16}[^\x00]\x00{3}\x08")


class ModelFiles(NamedTuple):
    """Each is a path or the file's content."""

    program: Path | bytes
    # A folder has one file for each weight. A model without parameters needs none.
    weights: Path | bytes | None


def locate(path: Path) -> ModelFiles | None:
    """None if `path` does not look like a Paddle model."""
    if path.name in (_OLD_PROGRAM, _OLD_WEIGHTS):
        return _with_weights(path.with_name(_OLD_PROGRAM), path.with_name(_OLD_WEIGHTS))
    if holds_program(path) or (path.suffix in _PROGRAM_SUFFIXES and path.exists()):
        return _with_weights(path, path.with_suffix(".pdiparams"))
    if path.suffix == ".pdiparams" and (found := _with_prefix(path.with_suffix(""))):
        return found
    if _holds_weights(path):
        programs = programs_in(path.parent) or programs_by_content(path.parent)
        if len(programs) == 1 and _weights_in(path.parent) == [path]:
            return ModelFiles(programs[0], path)
    if path.suffix == ".pdparams" and not _holds_weights(path):
        raise FileError(
            f"{path} holds a layer's state but no program. Load it into the layer and compile "
            "that, or save the layer with paddle.jit.save."
        )
    if path.suffix == ".pdiparams" or _holds_weights(path):
        raise FileError(
            f"{path} has no program beside it: {path.stem}.json or {path.stem}.pdmodel. Give the "
            "program's path, or both as (program, weights)."
        )
    return None if path.exists() else _with_prefix(path)


def is_pir(program: bytes, suffix: str) -> bool:
    """The content decides. The suffix only chooses which reader reports a damaged file."""
    if _PIR_HEAD.match(program):
        return True
    return suffix == ".json" and not _LEGACY_HEAD.match(program)


def programs_in(folder: Path) -> list[Path]:
    """One program for each model in the folder that has Paddle's usual names."""
    by_stem: dict[str, Path] = {}
    for path in filter(_is_program, _files_in(folder)):
        by_stem.setdefault(path.stem, path)
    return list(by_stem.values())


def programs_by_content(folder: Path) -> list[Path]:
    return [path for path in _files_in(folder) if holds_program(path)]


def _with_prefix(prefix: Path) -> ModelFiles | None:
    for suffix in _PROGRAM_SUFFIXES:
        program = Path(f"{prefix}{suffix}")
        if program.is_file() and (_is_program(program) or not Path(f"{prefix}.pdmodel").exists()):
            return _with_weights(program, Path(f"{prefix}.pdiparams"))
    return None


def _with_weights(program: Path, usual: Path) -> ModelFiles:
    """Weights under another name count only if no other program could own them."""
    folder = program.parent
    if usual.exists() or not program.exists():
        return ModelFiles(program, usual)
    if {path.stem for path in programs_by_content(folder)} - {program.stem}:
        return ModelFiles(program, usual)
    candidates = _weights_in(folder)
    if len(candidates) > 1:
        return ModelFiles(program, folder)
    return ModelFiles(program, candidates[0] if candidates else usual)


def _files_in(folder: Path) -> list[Path]:
    """Archives from a Mac add a `._` twin of each file."""
    return sorted(p for p in folder.iterdir() if not p.name.startswith("._") and p.is_file())


def _weights_in(folder: Path) -> list[Path]:
    return [path for path in _files_in(folder) if _holds_weights(path)]


def _is_program(path: Path) -> bool:
    """Model folders hold other JSON too."""
    if path.suffix != ".json":
        return path.suffix == ".pdmodel" or path.name == _OLD_PROGRAM
    if path.with_suffix(".pdiparams").exists() and not path.with_suffix(".pdmodel").exists():
        return True
    return holds_program(path)


def holds_program(path: Path) -> bool:
    head = _head(path)
    return bool(_PIR_HEAD.match(head) or _LEGACY_HEAD.match(head))


def _holds_weights(path: Path) -> bool:
    return _WEIGHTS_HEAD.match(_head(path)) is not None


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
