"""Tensors in .npy and .npz files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ipu_bridge.base.files import as_path, checked_size, read_arrays, written_atomically
from ipu_bridge.cli import images
from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.frontends.contents import format_of

if TYPE_CHECKING:
    from ipu_bridge.interface.signature import TensorSpec

Tensors = dict[str, NDArray[Any]]


def read_tensors(sources: Sequence[str], specs: Mapping[str, TensorSpec] | None = None) -> Tensors:
    """Each source is FILE or NAME=FILE. Unnamed arrays fill the other inputs in order.

    The images for one input make a batch; unnamed ones are for the model's first input.
    """
    named: Tensors = {}
    unnamed, input_names = [], list(specs or ())
    pictures: dict[str, list[Path]] = {}
    for source in sources:
        name, file = name_and_path(source)
        if specs and file.suffix.lower() in images.SUFFIXES:
            pictures.setdefault(name or input_names[0], []).append(file)
            continue
        arrays = _arrays(file)
        if name:
            if name not in arrays and len(arrays) != 1:
                raise OptionError(f"{file} holds {list(arrays)}, and none is {name!r}.")
            arrays = {name: arrays.get(name, next(iter(arrays.values())))}
        for key, array in arrays.items():
            # np.savez calls its positional arguments arr_0, arr_1 and so on.
            if not name and key not in input_names and key.startswith("arr_"):
                unnamed.append(array)
            elif key in named:
                raise OptionError(f"The input {key!r} is given twice.")
            else:
                named[key] = array
    for name, paths in pictures.items():
        if not specs or name not in specs or name in named:
            raise OptionError(f"The input {name!r} is unknown, or is given twice.")
        named[name] = images.read_images(paths, specs[name])
    free = [name for name in input_names if name not in named]
    if len(unnamed) > len(free):
        raise OptionError(
            f"Cannot tell which input each array is for. Name them: NAME={sources[0]}"
        )
    return named | dict(zip(free, unnamed, strict=False))


def name_and_path(source: str) -> tuple[str, Path]:
    """The parts of [NAME=]FILE. A file's own name may have a `=` in it."""
    name, _, file = source.partition("=")
    if not file or as_path(source).is_file():
        return "", as_path(source)
    return name, as_path(file)


def _arrays(path: Path) -> Tensors:
    checked_size(path, "the input")
    try:
        return read_arrays(path, "the input")
    except FileError as error:
        if (found := format_of(path)) and "NumPy" not in found.name:
            raise FileError(f"{error} It is {found.name}. Save it with numpy.save.") from None
        raise


def check_output_path(path: Path, count: int) -> None:
    if path.suffix.lower() != ".npz" and (path.suffix.lower() != ".npy" or count != 1):
        allowed = ".npy or .npz" if count == 1 else f".npz, for the model's {count} outputs"
        raise OptionError(f"The name of the output file must end in {allowed}; got {path}.")


def write_tensors(path: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    with written_atomically(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(tensors.values())))
            return
        # np.savez takes names as keywords, so it cannot store one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
