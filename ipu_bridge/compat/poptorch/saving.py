"""The file of `compileAndExport`: the call that a model was compiled for, without any pickle."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath, as_path, read_arrays, written_atomically
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.compat.poptorch.arguments import Call
from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.interface.convention import PLAIN_TYPES

_HEADER = "poptorch.json"
_VERSION = 1
_NAME_IN_A_FOLDER = "model.poptorch"


def save_call(call: Call, filename: StrPath) -> None:
    """`call` is one micro-batch. Its values are kept too, since forward must be able to run."""
    path = _file(filename)
    arrays: dict[str, Any] = {}
    header = {"version": _VERSION, "call": _described((call.args, dict(call.kwargs)), arrays)}
    arrays[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(path) as file:
        np.savez(file, **arrays)


def load_call(filename: StrPath) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and named arguments of one micro-batch."""
    arrays = read_arrays(_file(filename), "the exported model")
    try:
        header = json.loads(arrays[_HEADER].tobytes())
        if header["version"] > _VERSION:
            raise Error(f"{filename} was written by a newer release. Upgrade ipu_bridge.")
        args, kwargs = _restored(header["call"], arrays)
        return tuple(args), dict(kwargs)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise Error(f"Invalid file {filename}: our compileAndExport did not write it.") from None


def _file(filename: StrPath) -> Path:
    path = as_path(filename)
    return path / _NAME_IN_A_FOLDER if path.is_dir() else path


def _described(value: Any, arrays: dict[str, Array]) -> list[Any]:
    if isinstance(value, torch.Tensor):
        key = str(len(arrays))
        arrays[key] = to_iarray(value).numpy()
        return ["tensor", key]
    if type(value) in PLAIN_TYPES:
        return ["plain", value]
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, [_described(item, arrays) for item in items]]
    raise Error(
        f"Cannot save an argument of type {type(value).__name__}, since only pickle could load it. "
        "Use tensors, numbers and strings, or plain tuples, lists and dicts of them."
    )


def _restored(described: Any, arrays: dict[str, Array]) -> Any:
    kind, content = described
    if kind == "tensor":
        return torch.from_numpy(arrays[content])
    if kind == "plain":
        return content
    container = {"list": list, "tuple": tuple, "dict": dict}[kind]
    return container([_restored(item, arrays) for item in content])
