"""An executable loaded on a device: converts between the host's dtypes and the device's."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import cast

import numpy as np

from ipu_bridge import _native
from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.dialect.values import dtype
from ipu_bridge.errors import InputError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.runtime.backend import Session
from ipu_bridge.runtime.batching import in_steps, joined_shape, with_rows_first
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart import PopartSession
from ipu_bridge.runtime.simulator.translation import SimulatorSession

_log = logging.getLogger("ipu_bridge")


class Program:
    def __init__(self, executable: Executable, device: Device) -> None:
        self.executable = executable
        self._count = executable.options.micro_batches
        self._step_rows = (executable.options.batch_size or 0) * self._count
        graph, signature = executable.model.graph, executable.signature
        streamed = [(i, spec) for i, spec in enumerate(signature.inputs) if not spec.is_empty]
        self._feeds = [
            (position, spec.name, None if spec.dtype == dtype(value) else dtype(value))
            for (position, spec), value in zip(streamed, graph.inputs, strict=True)
        ]
        declared = [spec.dtype for spec in signature.outputs]
        self._converts_results = declared != [dtype(value) for value in graph.outputs]
        self._batch_axes = [spec.batch_axis for spec in signature.outputs]
        self._warned_of: set[str] = set()
        logging.getLogger("ipu_bridge.progress").debug("loading on the %s", device.kind)
        self._session: Session = _open(executable, device)

    def run(self, inputs: Sequence[_native.IArray]) -> list[Array]:
        """The inputs must already have been checked against the signature."""
        if not any(self._batch_axes):
            rows = self._step_rows
            return in_steps(self._step, inputs, rows) if rows else self._step(inputs)
        results = in_steps(self._step_with_rows_first, inputs, self._step_rows or inputs[0].dim(0))
        return [
            np.ascontiguousarray(np.moveaxis(result, 0, axis))
            for result, axis in zip(results, self._batch_axes, strict=True)
        ]

    def _step_with_rows_first(self, inputs: Sequence[_native.IArray]) -> list[Array]:
        return [
            with_rows_first(result, axis, self._count)
            for result, axis in zip(self._step(inputs), self._batch_axes, strict=True)
        ]

    def _step(self, inputs: Sequence[_native.IArray]) -> list[Array]:
        results = self._session.run(
            [
                inputs[position]
                if element is None
                else self._converted(inputs[position], name, element)
                for position, name, element in self._feeds
            ]
        )
        if not self._converts_results:
            return results
        returned = iter(results)
        return [
            np.empty(joined_shape(cast(Dims, spec.shape), self._count), spec.dtype)
            if spec.is_empty
            else _native.IArray(next(returned)).astype(cast(DType, spec.dtype)).numpy()
            for spec in self.executable.signature.outputs
        ]

    def _converted(self, array: _native.IArray, name: str, element: np.dtype) -> _native.IArray:
        converted = to_device(array, name, element)
        if converted.saturated and name not in self._warned_of:
            self._warned_of.add(name)
            _log.warning("The input %r has values beyond half precision; they became ±65504.", name)
        return converted


def to_device(array: _native.IArray, name: str, element: DType) -> _native.IArray:
    try:
        return array.astype(element)
    except InputError as error:
        raise InputError(f"The input {name!r} cannot go to the device: {error}") from None


def _open(executable: Executable, device: Device) -> Session:
    graph = executable.model.graph
    if device.kind == "simulator" or not graph.outputs:
        return SimulatorSession(graph, executable.options.micro_batches)
    return PopartSession(executable, device)
