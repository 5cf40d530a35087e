"""Weights that an ONNX model keeps in files beside it."""

from __future__ import annotations

import logging
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ipu_bridge.base.files import checked_size, real_path
from ipu_bridge.dialect.absent import USE_PLAN, AbsentTensor
from ipu_bridge.errors import FileError

_log = logging.getLogger("ipu_bridge")


class ExternalData:
    """Reads each file once. Mapping it would let a new export change a live model's weights."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._located: dict[str, Path] = {}
        self._contents: dict[Path, NDArray[np.uint8]] = {}
        self._missing: set[str] = set()

    def absent(self, tensor: object) -> AbsentTensor | None:
        """An absent weight in place of a tensor whose file is not there."""
        if not isinstance(tensor, ir.ExternalTensor):
            return None
        location = str(tensor.location)
        if location not in self._missing:
            if self._model_path is not None and self._path(location, tensor.name).exists():
                return None
            self._missing.add(location)
            if len(self._missing) == 1:
                _log.info("%s is missing, so the plan goes by its weights' shapes.", location)
        if min(tensor.shape.numpy(), default=0) < 0:
            raise FileError(f"The weight {tensor.name!r} is damaged: its shape is {tensor.shape}.")
        return AbsentTensor(tensor.dtype.numpy(), tensor.shape.numpy())

    def read(self, tensor: ir.ExternalTensor) -> NDArray[Any]:
        location = str(tensor.location)
        if location not in self._located:
            self._located[location] = self._locate(location, tensor.name)
        path = self._located[location]
        if path not in self._contents:
            self._contents[path] = np.fromfile(path, np.uint8)
        start, size = tensor.offset or 0, tensor.nbytes
        data = self._contents[path][start : start + size]
        if start < 0 or data.size != size or tensor.length not in (None, size):
            raise FileError(
                f"{location} is truncated or belongs to another model: the weight {tensor.name!r} "
                f"needs {size} bytes at offset {start}, and the file has {path.stat().st_size}."
            )
        shape = tensor.shape.numpy()
        if tensor.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=tensor.dtype, dims=shape, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(packed)
        return data.view(tensor.dtype.numpy()).reshape(shape)

    def _locate(self, location: str, weight: str | None) -> Path:
        path = self._path(location, weight)
        try:
            checked_size(path, "the external data")
        except FileError as error:
            raise error if path.exists() else FileError(f"{error} {USE_PLAN}") from None
        return real_path(path)

    def _path(self, location: str, weight: str | None) -> Path:
        if self._model_path is None:
            raise FileError(
                f"The weight {weight!r} is in the external file {location!r}, and a model given "
                f"in memory has no folder. Give the model's path. {USE_PLAN}"
            )
        relative = PureWindowsPath(location)  # splits at either kind of slash
        path = self._model_path.parent.joinpath(*relative.parts)
        inside = not relative.anchor and ".." not in relative.parts
        target = real_path(path)
        if not inside or not any(map(target.is_relative_to, _homes(self._model_path))):
            raise FileError(
                f"The external data of {weight!r} is at {location!r}, outside the model's folder. "
                "Keep the data file beside the model."
            )
        return path


def _homes(model_path: Path) -> list[Path]:
    """Where a link may lead. A Hugging Face cache links `snapshots/...` into `blobs/`."""
    folder = model_path.parent.resolve()
    homes = [folder, model_path.resolve().parent]
    for ancestor in folder.parents:
        if ancestor.name == "snapshots":
            homes += [ancestor.parent / "blobs", ancestor.parent.parent / "blobs"]
    return homes
