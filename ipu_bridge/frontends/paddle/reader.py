"""From a saved model's files to ONNX."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import checked_size
from ipu_bridge.errors import FileError, InputError
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.legacy import read_legacy
from ipu_bridge.frontends.paddle.location import ModelFiles, is_pir
from ipu_bridge.frontends.paddle.parameters import read_parameters
from ipu_bridge.frontends.paddle.pir import read_pir
from ipu_bridge.frontends.paddle.program import MAX_PROGRAM_BYTES, MalformedProgram, Program


@dataclass(frozen=True)
class SavedModel:
    """A program with its weights, which can be converted more than once."""

    program: Program
    weights: Mapping[str, Array]
    label: str  # what errors call the program

    def to_onnx(self, ends: Sequence[str] = (), trusts_sizes: bool = True) -> ir.Model:
        # With a name that is unknown, all is converted; the lowering then suggests the nearest.
        known_ends = ends if set(ends) <= self.program.types.keys() else ()
        with blaming(self.label):
            return convert(self.program, self.weights, known_ends, trusts_sizes)


def read(
    files: ModelFiles,
    ends: Sequence[str] = (),
    mapped: bool = False,
    output_count: int | None = None,
) -> ir.Model:
    return load(files, mapped, output_count).to_onnx(ends)


def load(files: ModelFiles, mapped: bool = False, output_count: int | None = None) -> SavedModel:
    """Unless `mapped`, the weights are copied: saving over the file must not change the model."""
    label = str(files.program) if isinstance(files.program, Path) else "The program in memory"
    with blaming(label):
        program = _parsed(files.program, label)
        if output_count is not None:  # a capture saves more than the layer returns
            del program.main.results[output_count:], program.output_names[output_count:]
        if not program.main.results:
            raise MalformedProgram("it has no outputs, so it was not saved for inference")
        if untyped := {*program.parameters, *program.main.arguments} - program.types.keys():
            raise MalformedProgram(f"{min(untyped)!r} is not a dense tensor")
    types = {name: program.types[name] for name in program.parameters}
    if not types:
        return SavedModel(program, {}, label)
    if files.weights is None:
        raise FileError(f"{label} has parameters, so give its weights too.")
    weights = read_parameters(files.weights, types)
    if not mapped:
        weights = {name: data.copy() for name, data in weights.items()}
    return SavedModel(program, weights, label)


def _parsed(given: Path | bytes, label: str) -> Program:
    size = checked_size(given, "the program") if isinstance(given, Path) else len(given)
    if size > MAX_PROGRAM_BYTES:
        raise FileError(f"{label} is larger than a program may be, {MAX_PROGRAM_BYTES >> 20} MiB.")
    data, suffix = (given.read_bytes(), given.suffix) if isinstance(given, Path) else (given, "")
    return read_pir(data) if is_pir(data, suffix) else read_legacy(data)


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except (MalformedProgram, InputError) as error:
        raise FileError(
            f"{label} is not a valid Paddle program: {str(error).rstrip('.')}."
        ) from error
