"""Run a segment on the host, with ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.standard import host_session
from ipu_bridge.errors import DeviceError, StoppedOnData
from ipu_bridge.executable.executable import HostSegment
from ipu_bridge.interface.rows import joined, micro_batches


class HostStep:
    """It takes and gives arrays, or whatever else ONNX Runtime has for a value, such as a list."""

    def __init__(self, segment: HostSegment) -> None:
        self._count, self._shapes = segment.micro_batches, segment.ports.input_shapes
        self._inputs = [spec.name for spec in segment.ports.inputs]
        self._outputs = [spec.name for spec in segment.ports.outputs]
        try:
            self._session = host_session(
                ir.serde.serialize_model(segment.model).SerializeToString()
            )
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise DeviceError(f"The host cannot load its part of the model: {error}") from error

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self._count == 1:
            return self._run(inputs)
        batches = micro_batches(list(map(IArray, inputs)), self._shapes, self._count)
        return joined(list(map(self._run, batches)))

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            results = self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))
        except Exception as error:
            cause = str(error).rpartition(" : ")[2]
            raise StoppedOnData(f"The host's part of the model stopped: {cause}") from error
        # ONNX Runtime hands an input back as the caller's own array.
        return [np.array(y) if any(y is x for x in inputs) else y for y in results]
