"""From a saved model's files to ONNX."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.files import checked_size
from ipu_bridge.errors import FileError, InputError
from ipu_bridge.frontends.paddle.converter import convert
from ipu_bridge.frontends.paddle.legacy import read_legacy
from ipu_bridge.frontends.paddle.location import ModelFiles
from ipu_bridge.frontends.paddle.parameters import read_parameters
from ipu_bridge.frontends.paddle.pir import read_pir
from ipu_bridge.frontends.paddle.program import MAX_PROGRAM_BYTES, MalformedProgram


def read(
    files: ModelFiles,
    ends: Sequence[str] = (),
    mapped: bool = False,
    output_count: int | None = None,
) -> ir.Model:
    """Unless `mapped`, the weights are copied: saving over the file must not change the model."""
    path = files.program
    if checked_size(path, "the program") > MAX_PROGRAM_BYTES:
        raise FileError(f"{path} is larger than a program may be, {MAX_PROGRAM_BYTES >> 20} MiB.")
    try:
        program = (read_pir if path.suffix == ".json" else read_legacy)(path.read_bytes())
        if output_count is not None:  # a capture saves more than the layer returns
            del program.main.results[output_count:], program.output_names[output_count:]
        if not program.main.results:
            raise MalformedProgram("it has no outputs, so it was not saved for inference")
        if untyped := {*program.parameters, *program.main.arguments} - program.types.keys():
            raise MalformedProgram(f"{min(untyped)!r} is not a dense tensor")
        types = {name: program.types[name] for name in program.parameters}
        weights = read_parameters(files.weights, types) if types else {}
        if not mapped:
            weights = {name: data.copy() for name, data in weights.items()}
        # With a name that is unknown, all is converted; the lowering then suggests the nearest.
        return convert(program, weights, ends if set(ends) <= program.types.keys() else ())
    except (MalformedProgram, InputError) as error:
        raise FileError(
            f"{path} is not a valid Paddle program: {str(error).rstrip('.')}."
        ) from error
