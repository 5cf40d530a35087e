"""What every version of the `.ipub` file shares: a ZIP archive whose weights can be mapped."""

from __future__ import annotations

import json
import math
import mmap
import struct
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import xxhash

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.dialect.verify import verify
from ipu_bridge.errors import FileError

SUFFIX = ".ipub"
MANIFEST, WEIGHTS = "manifest.json", "weights.bin"
GENERATOR = "generator"  # the field of the manifest that only a generator's file has
MAX_MEMBER_BYTES = 2**30  # of any member but the weights, once it is decompressed
LOCAL_HEADER = struct.Struct("<26xHH")  # a member's, up to the lengths of its name and extra field


class Container:
    """An open archive. Damage shows as one of the errors that `archive.opened` lists."""

    def __init__(self, archive: zipfile.ZipFile, mapped: mmap.mmap, path: str) -> None:
        self._archive, self._mapped, self._path = archive, mapped, path
        if MANIFEST not in archive.namelist():
            raise FileError(f"{path} is not an {SUFFIX} file, or is damaged: it has no {MANIFEST}.")
        self.manifest: Mapping[str, Any] = json.loads(self.read(MANIFEST))
        if self.manifest["format"] != "ipu_bridge":
            raise FileError(f"{path} is not an {SUFFIX} file.")
        self._weights: Array | None = None

    def graph(self, member: str) -> ir.Model:
        """A verified graph in the dialect."""
        model = self.any_graph(member)
        verify(model.graph)
        return model

    def any_graph(self, member: str) -> ir.Model:
        """A graph whose numeric initializers are views of the mapped weights."""
        model = ir.serde.deserialize_model(onnx.ModelProto.FromString(self.read(member)))
        for value in model.graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                data = self.tensor(value.const_value.offset or 0, dtype(value), dims(value))
                value.const_value = ir.Tensor(data, name=value.name)
        return model

    def tensor(self, offset: int, element: DType, shape: Dims) -> Array:
        if self._weights is None:
            self._weights = self._mapped_weights()
        return np.frombuffer(self._weights, element, math.prod(shape), offset).reshape(shape)

    def size(self, name: str) -> int:
        """Of a member, once it is decompressed."""
        return self._archive.getinfo(name).file_size

    def read(self, name: str) -> bytes:
        member = self._archive.getinfo(name)
        if member.file_size > MAX_MEMBER_BYTES:
            raise ValueError(f"{name} is larger than {MAX_MEMBER_BYTES >> 30} GiB")
        with self._archive.open(member) as file:
            return file.read(member.file_size + 1)  # reaching the end checks the CRC

    def _mapped_weights(self) -> Array:
        member = self._archive.getinfo(WEIGHTS)
        if member.compress_type != zipfile.ZIP_STORED:
            raise FileError(
                f"{self._path} is damaged, or was packed again with compression, so it cannot be "
                "mapped."
            )
        lengths = LOCAL_HEADER.unpack_from(self._mapped, member.header_offset)
        start = member.header_offset + LOCAL_HEADER.size + sum(lengths)
        weights = np.frombuffer(self._mapped, np.uint8, member.file_size, start)
        if xxhash.xxh3_128_hexdigest(weights.data) != self.manifest["weights_xxh3_128"]:
            raise ValueError("the weights do not match their checksum")
        return weights
