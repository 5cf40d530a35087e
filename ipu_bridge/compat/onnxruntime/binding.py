"""Inputs and outputs that are bound before a run, in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnxruntime import OrtValue

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compat.missing import Adapter
from ipu_bridge.errors import InputError, OptionError


class IOBinding(Adapter):
    """Bound buffers are read and written at each run, so the program may reuse them."""

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}  # None gets a new buffer at each run
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_host(name, device_type)
        self._inputs[name] = _array_at(name, buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_host(name, device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        else:
            buffer = _array_at(name, buffer_ptr, element_type, shape)
            self._outputs[name] = OrtValue.ortvalue_from_numpy(buffer)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(value.numpy()) for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: inputs are read during the run."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: a run returns with its outputs written."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Array]]) -> None:
        if not self._outputs:
            raise InputError("No output is bound. Call bind_output first.")
        results = dict(zip(self._outputs, run(list(self._outputs), self._inputs), strict=True))
        buffers = {name: value for name, value in self._outputs.items() if value is not None}
        for name, value in buffers.items():
            buffer, result = value.numpy(), results[name]
            if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
                raise InputError(
                    f"The buffer for {name!r} must be {result.dtype} {result.shape}; "
                    f"got {buffer.dtype} {buffer.shape}."
                )
        for name, value in buffers.items():
            value.update_inplace(np.require(results[name], requirements="C"))
        self._results = [
            buffers[name] if name in buffers else OrtValue.ortvalue_from_numpy(result)
            for name, result in results.items()
        ]


def _require_host(name: str, device_type: str) -> None:
    if device_type != "cpu":
        raise OptionError(f'{name!r} cannot be bound on {device_type!r}. Use "cpu".')


def _array_at(name: str, address: int, element_type: Any, shape: Sequence[int] | None) -> Array:
    if not address or element_type is None or shape is None:
        raise OptionError(f"The buffer for {name!r} needs an address, element_type and shape.")
    if isinstance(element_type, int):
        element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    size = math.prod(shape) * np.dtype(element_type).itemsize
    memory = (ctypes.c_char * size).from_address(address)
    return np.frombuffer(memoryview(memory), element_type).reshape(shape)
