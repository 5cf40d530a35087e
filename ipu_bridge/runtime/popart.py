"""The backend for IPUs and Poplar's IPU Model. It has been run only against a test double."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge._native import IArray
from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.runtime import sdk
from ipu_bridge.runtime.batching import joined_shape
from ipu_bridge.runtime.devices import Device


class PopartSession:
    def __init__(
        self, executable: Executable, device: Device, optimizer: Any = None, **more: Any
    ) -> None:
        """`more` are further fields of the driver's settings."""
        driver, options, report = sdk.driver(), executable.options, executable.report
        graph, settings = executable.model.graph, driver.Settings()
        fields = {
            "batches_per_step": options.batches_per_step,
            "replicas": options.replicas,
            "sharded": report.num_ipus > 1,
            "pipelining": report.pipelined,
            "partials": options.partials,
            "cache_path": device.cache_dir
            if device.kind == "ipu"
            else "",  # the IPU Model has none
        }
        for name, value in (fields | more).items():
            setattr(settings, name, value)
        self._count = options.micro_batches * settings.accumulation
        self._inputs = [value.name for value in graph.inputs]
        self._outputs = [(value.name, dims(value), dtype(value)) for value in graph.outputs]
        self.lock = device.lock
        with self.lock, _serialized(executable.model) as model:
            handle = device.handle(options.target, report.num_ipus, options.replicas)
            anchors = [name for name, _, _ in self._outputs]
            self.driver_session = driver.Session(model, anchors, handle, settings, optimizer)

    def run(self, inputs: Sequence[IArray]) -> list[Array]:
        results = {
            name: np.empty(joined_shape(shape, self._count), element)
            for name, shape, element in self._outputs
        }
        with self.lock:
            self.driver_session.run(dict(zip(self._inputs, inputs, strict=True)), wrapped(results))
        return list(results.values())


def wrapped(arrays: Mapping[Any, Array]) -> dict[str, IArray]:
    return {name: IArray(array) for name, array in arrays.items()}


@contextlib.contextmanager
def _serialized(model: ir.Model) -> Iterator[bytes]:
    """Weights past protobuf's limit stay in a file, which PopART reads while it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export_onnx(model, path, absolute=True)
        yield path.read_bytes()
