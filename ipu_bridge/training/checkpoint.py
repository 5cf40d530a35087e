"""The checkpoint file, which docs/formats.md describes."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.files import StrPath, as_path, read_arrays, written_atomically
from ipu_bridge.errors import FileError

FORMAT_VERSION = 2
_HEADER = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    """Everything that training changes."""

    optimizer: str
    seed: int
    steps: int
    batches_seen: int  # by the `fit` that was under way
    # By the source's name: the value, and then the optimizer's moments if it has any.
    tensors: Mapping[str, tuple[Array, ...]]
    buffers: Mapping[str, Array] = field(default_factory=dict)  # that the model's forward updates


def save(checkpoint: Checkpoint, path: StrPath) -> None:
    header = {
        "format_version": FORMAT_VERSION,
        "optimizer": checkpoint.optimizer,
        "seed": checkpoint.seed,
        "steps": checkpoint.steps,
        "batches_seen": checkpoint.batches_seen,
    }
    arrays: dict[str, Any] = {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for name, tensors in checkpoint.tensors.items():
        arrays[f"weight/{name}"], *moments = tensors
        arrays.update((f"moment{index}/{name}", x) for index, x in enumerate(moments, 1))
    arrays.update((f"buffer/{name}", x) for name, x in checkpoint.buffers.items())
    with written_atomically(path) as file:
        np.savez(file, **arrays)


class _OnlyTried(Exception):
    """Leaves a write unfinished, so that no file is made or replaced."""


def require_writable(path: StrPath) -> None:
    """Raise now what `save` would raise for this path, and not after hours of training."""
    with contextlib.suppress(_OnlyTried), written_atomically(path):
        raise _OnlyTried


def load(path: StrPath) -> Checkpoint:
    """What the file holds, whichever model it is of."""
    arrays = read_arrays(as_path(path), "the checkpoint")
    try:
        header = json.loads(arrays.pop(_HEADER).tobytes())
        if header["format_version"] > FORMAT_VERSION:
            raise FileError(f"{path} is a checkpoint of a newer release. Upgrade ipu_bridge.")
        read = _read_version_2 if header["format_version"] == 2 else _read_version_1
        return read(header, arrays)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise FileError(f"{path} is not a checkpoint of ipu_bridge.") from None


def _read_version_1(header: Mapping[str, Any], arrays: dict[str, Array]) -> Checkpoint:
    """This reader is frozen: it names every field, and assumes nothing about the model."""
    tensors = {}
    for key in [key for key in arrays if key.startswith("weight/")]:
        name = key.removeprefix("weight/")
        keys = [k for k in (key, f"moment1/{name}", f"moment2/{name}") if k in arrays]
        tensors[name] = tuple(map(arrays.pop, keys))
        if any((x.shape, x.dtype) != (tensors[name][0].shape, F32) for x in tensors[name]):
            raise ValueError(name)
    if arrays:
        raise ValueError(min(arrays))
    return Checkpoint(
        optimizer=header["optimizer"],
        seed=abs(int(header["seed"])),
        steps=abs(int(header["steps"])),
        batches_seen=abs(int(header["batches_seen"])),
        tensors=tensors,
    )


def _read_version_2(header: Mapping[str, Any], arrays: dict[str, Array]) -> Checkpoint:
    """This reader is frozen too. Version 2 adds buffers, and moments after the second."""
    keys = [key for key in arrays if key.startswith("buffer/")]
    buffers = {key.removeprefix("buffer/"): arrays.pop(key) for key in keys}
    further: dict[str, list[Array]] = {}
    for name in [key.removeprefix("moment2/") for key in arrays if key.startswith("moment2/")]:
        later = (f"moment{index}/{name}" for index in itertools.count(3))
        further[name] = [arrays.pop(key) for key in itertools.takewhile(arrays.__contains__, later)]
    found = _read_version_1(header, arrays)
    tensors = {name: (*own, *further.get(name, ())) for name, own in found.tensors.items()}
    if any((x.shape, x.dtype) != (own[0].shape, F32) for own in tensors.values() for x in own):
        raise ValueError("a moment differs from its weight")
    return replace(found, tensors=tensors, buffers=buffers)
