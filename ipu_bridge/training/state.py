"""Everything that training changes, and its checkpoint file, which docs/formats.md describes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.files import StrPath, as_path, read_arrays, written_atomically
from ipu_bridge.errors import FileError

FORMAT_VERSION = 1
_HEADER = "checkpoint.json"


@dataclass
class State:
    """Arrays are replaced and never written to, so whoever holds one holds a snapshot."""

    optimizer: str
    seed: int
    # By the variable's name: its value, then the optimizer's moments if it is a weight.
    tensors: dict[str, list[Array]] = field(default_factory=dict)
    steps: int = 0
    batches_seen: int = 0  # by the `fit` that is under way

    def header(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("optimizer", "seed", "steps", "batches_seen")
        }

    def save(self, path: StrPath) -> None:
        header = json.dumps({"format_version": FORMAT_VERSION, **self.header()})
        arrays: dict[str, Any] = {_HEADER: np.frombuffer(header.encode(), np.uint8)}
        for name, tensors in self.tensors.items():
            arrays.update((_key(name, index), array) for index, array in enumerate(tensors))
        with written_atomically(path) as file:
            np.savez(file, **arrays)

    def from_file(self, path: StrPath) -> State:
        """The state in a checkpoint, which must be of the same model and optimizer as this one."""
        arrays = read_arrays(as_path(path), "the checkpoint")
        header = _read_header(arrays, path)
        if header["optimizer"] != self.optimizer:
            raise FileError(f"{path} was trained with {header['optimizer']}, not {self.optimizer}.")
        tensors: dict[str, list[Array]] = {}
        for name, own in self.tensors.items():
            for key in (_key(name, index) for index in range(len(own))):
                found = arrays.pop(key, None)
                if found is None or (found.shape, found.dtype) != (own[0].shape, F32):
                    raise FileError(
                        f"{path} is of another model or optimizer: it lacks {key!r} as float32 "
                        f"{own[0].shape}."
                    )
                tensors.setdefault(name, []).append(found)
        if arrays:
            raise FileError(
                f"{path} is of another model or optimizer: it also holds {min(arrays)!r}."
            )
        return State(tensors=tensors, **header)


def _key(name: str, index: int) -> str:
    return f"moment{index}/{name}" if index else f"weight/{name}"


def _read_header(arrays: dict[str, Array], path: StrPath) -> Mapping[str, Any]:
    try:
        header = json.loads(arrays.pop(_HEADER).tobytes())
        if header["format_version"] > FORMAT_VERSION:
            raise FileError(f"{path} is a checkpoint of a newer release. Upgrade ipu_bridge.")
        counts = {name: abs(int(header[name])) for name in ("seed", "steps", "batches_seen")}
        return {"optimizer": header["optimizer"], **counts}
    except (KeyError, TypeError, ValueError):
        raise FileError(f"{path} is not a checkpoint of ipu_bridge.") from None
