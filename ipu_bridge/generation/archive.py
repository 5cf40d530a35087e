"""A generator's `.ipub` file: an executable, with the settings and the tokenizer that it needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ipu_bridge.base.checks import count
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.dialect.values import dims
from ipu_bridge.errors import FileError
from ipu_bridge.executable import archive
from ipu_bridge.executable.archive.container import GENERATOR, SUFFIX, Container
from ipu_bridge.executable.executable import Executable
from ipu_bridge.frontends.contents import model_path
from ipu_bridge.generation.compiled import CompiledGenerator
from ipu_bridge.generation.decoder import STEP, Sizes

_TOKENIZER_FOLDER = "tokenizer/"
_MAX_TOKENIZER_BYTES = 2**28
# We never unpack the archive, but a user may. So no name leads out of the folder.
_PLAIN_NAME = re.compile(r"\w[\w.+ -]*(/\w[\w.+ -]*)?", re.ASCII)


def save(compiled: CompiledGenerator, path: StrPath) -> None:
    """The executable has only its variables' first values, so no text can reach the file."""
    files = dict(sorted(compiled.tokenizer_files.items()))
    if fault := _fault_of_tokenizer(files, map(len, files.values())):
        raise FileError(f"Cannot write {path}: {fault}.")
    record = {
        "batch_size": compiled.sizes.rows,
        "chunk_size": compiled.sizes.chunk_size,
        "max_length": compiled.sizes.max_length,
        "vocabulary_size": compiled.vocabulary_size,
        "generation_config": dict(compiled.generation_config),
        "tokenizer_files": list(files),
    }
    members = {_TOKENIZER_FOLDER + name: data for name, data in files.items()}
    archive.save(compiled.executable, path, {GENERATOR: record}, members)


def load(path: StrPath) -> CompiledGenerator:
    """A folder stands for its one `.ipub` file."""
    way_out = "To make a generator from a model's folder or name, call ipu_bridge.Generator"
    if as_path(path).is_dir() and not any(as_path(path).glob(f"*{SUFFIX}")):
        raise FileError(f"The folder {path} holds no {SUFFIX} file. {way_out}.")
    with archive.opened(model_path(as_path(path), [SUFFIX]), way_out) as container:
        if GENERATOR not in container.manifest:
            raise FileError(
                f"{path} holds a compiled model, and not a generator. Open it with "
                "ipu_bridge.load, or run it with `ipu-bridge run`."
            )
        record = container.manifest[GENERATOR]
        sizes = Sizes(*(_size(record, name) for name in ("batch_size", "chunk_size", "max_length")))
        executable = archive.read(container)
        _check_sizes(executable, sizes)
        return CompiledGenerator(
            executable=executable,
            sizes=sizes,
            vocabulary_size=_size(record, "vocabulary_size"),
            generation_config={**record["generation_config"]},
            tokenizer_files=_tokenizer_files(container, record["tokenizer_files"]),
        )


def _size(record: Mapping[str, Any], name: str) -> int:
    return count(name, record[name], 2**31 - 1)


def _check_sizes(executable: Executable, sizes: Sizes) -> None:
    """A wrong `max_length` would let a step write past the cache's end."""
    (variant,) = executable.entries[STEP].variants
    (segment,) = variant.device_segments
    held = {name: dims(value) for name, (value, _) in segment.carried.items()}
    if (
        variant.signature.inputs[0].shape != (sizes.rows, sizes.chunk_size)
        or sizes.chunk_size > sizes.max_length
        or not any(sizes.max_length in shape for shape in held.values())
        or any(executable.variables[name].shape != shape for name, shape in held.items())
    ):
        raise ValueError("its sizes are not those of its graph")


def _tokenizer_files(container: Container, names: list[str]) -> dict[str, bytes]:
    sizes = (container.size(_TOKENIZER_FOLDER + name) for name in names)
    if fault := _fault_of_tokenizer(names, sizes):
        raise ValueError(fault)
    return {name: container.read(_TOKENIZER_FOLDER + name) for name in names}


def _fault_of_tokenizer(names: Iterable[str], sizes: Iterable[int]) -> str | None:
    for name in names:
        if not _PLAIN_NAME.fullmatch(name):
            return f"{name!r} is not a plain name for a file of the tokenizer"
    if sum(sizes) > _MAX_TOKENIZER_BYTES:
        return f"the tokenizer's files are larger than {_MAX_TOKENIZER_BYTES >> 20} MiB"
    return None
