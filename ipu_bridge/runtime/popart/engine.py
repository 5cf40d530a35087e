"""One segment, compiled by PopART."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.executable.executable import Segment, weight_variable
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.executable.popart_model import popart_model
from ipu_bridge.executable.ports import as_held
from ipu_bridge.interface.rows import joined_shape
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart import instances, sdk


class Engine:
    """A compiled segment, and the mapping of its tensors to the session's variables.

    The IPUs hold one engine at a time, and loading another loses its variables. The session sees
    to it that an engine has current ones before it runs.
    """

    def __init__(
        self,
        segment: Segment,
        device: Device,
        variables: dict[str, Array],
        optimizer: Any = None,
        options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`options` are PopART's, by dotted name. `settings` are further fields of the driver's."""
        self._variables, self._count = variables, segment.micro_batches
        self._inputs = [value.name for value in segment.streamed_inputs]
        self._result_count = len(anchors := segment.streamed_outputs)
        if not anchors:  # PopART needs one, so the smallest part of the state crosses to the host
            anchors = [min(segment.model.graph.outputs, key=lambda v: math.prod(dims(v)))]
        self._outputs = {value.name: (dims(value), dtype(value)) for value in anchors}
        held = {weight_variable(name): value for name, value in segment.trained.items()}
        held |= {name: value for name, (value, _) in segment.carried.items()}
        # For each variable, PopART's name for it and its dtype there.
        self.tensors = {name: (value.name or "", dtype(value)) for name, value in held.items()}
        self._changes_variables = bool(segment.state)
        self._is_ahead = False  # of the host's copy of the variables
        placement, fields = segment.placement, sdk.driver().Settings()
        defaults = {
            "batches_per_step": placement.batches_per_step,
            "replicas": placement.replicas,
            "sharded": placement.ipus > 1,
            "pipelining": placement.pipelined,
            "partials": placement.partials,
            "constant_weights": optimizer is not None or not held,  # training ignores it
            "cache_path": device.cache_dir if device.kind == "ipu" else "",
            "options": {name: _words(value) for name, value in (options or {}).items()},
        }
        for name, value in (defaults | settings).items():
            setattr(fields, name, value)
        with _serialized(popart_model(segment, variables)) as model:
            handle = device.handle(placement.target, placement.ipus, placement.replicas)
            self.driver = instances.open_session(
                segment, model, list(self._outputs), handle, fields, optimizer
            )

    def run(self, inputs: Sequence[IArray]) -> list[Array]:
        results = {
            name: np.empty(joined_shape(shape, self._count), element)
            for name, (shape, element) in self._outputs.items()
        }
        self.driver.run(dict(zip(self._inputs, inputs, strict=True)), _wrapped(results))
        self._is_ahead = self._changes_variables
        return list(results.values())[: self._result_count]

    def push(self) -> None:
        """Give the device the host's variables."""
        if arrays := self._for_device():
            self.driver.write_weights(_wrapped(arrays))
        self._is_ahead = False

    def pull(self) -> None:
        """Give the host the variables that the device has changed."""
        if self._is_ahead:
            self._variables.update(self._from_device())
            self._is_ahead = False

    def _for_device(self) -> dict[str, Array]:
        tensors = self.tensors.items()
        return {
            tensor: as_held(self._variables[name], element) for name, (tensor, element) in tensors
        }

    def _from_device(self) -> dict[str, Array]:
        tensors = self.tensors.items()
        arrays = {
            name: np.empty(self._variables[name].shape, element) for name, (_, element) in tensors
        }
        self.driver.read_weights({tensor: IArray(arrays[name]) for name, (tensor, _) in tensors})
        return arrays


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item).lower() if isinstance(item, bool) else str(item) for item in items]


def _wrapped(arrays: Mapping[Any, Array]) -> dict[str, IArray]:
    return {name: IArray(array) for name, array in arrays.items()}


@contextlib.contextmanager
def _serialized(model: ir.Model) -> Iterator[bytes]:
    """Weights past protobuf's limit stay in a file, which PopART reads while it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export_onnx(model, path, absolute=True)
        yield path.read_bytes()
