"""The object that `compile` and `load` return."""

from __future__ import annotations

import functools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.files import StrPath
from ipu_bridge.base.options import Options
from ipu_bridge.errors import CompileError, DeviceError, InputError, OptionError
from ipu_bridge.executable import archive
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.interface.calling import Callee
from ipu_bridge.interface.signature import Shapes, Signature, TensorSpec
from ipu_bridge.planner.report import Report
from ipu_bridge.runtime.batching import joined_shape, micro_batch_shapes
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.layers import LayerProgram
from ipu_bridge.runtime.program import Program

MAX_CACHED_SHAPES = 8
OnLayer = Callable[[str, Array], object]
_log = logging.getLogger("ipu_bridge")


class Model(Callee):
    """Made by `ipu_bridge.compile` or `ipu_bridge.load`. It may be called from several threads."""

    def __init__(
        self,
        signature: Signature,
        options: Options,
        device: Device,
        executable: Executable | Callable[[Shapes], Executable],
    ) -> None:
        device.check_target(options.target)
        super().__init__(signature)
        self._options, self._device, self._closed = options, device, False
        self._compile = (lambda _: executable) if isinstance(executable, Executable) else executable
        self._executable = executable if isinstance(executable, Executable) else None
        self._programs: OrderedDict[Shapes, Program] = OrderedDict()  # by micro-batch shapes
        self._latest: tuple[Shapes, Program] | None = None  # with the shapes of the call
        self._inspected: tuple[Program, LayerProgram] | None = None
        self._cache_lock = threading.Lock()
        self._compile_lock = threading.Lock()

    @property
    def device(self) -> Device:
        """Where the model runs: `device.kind` is "ipu", "ipu_model" or "simulator"."""
        return self._device

    @property
    def keep_fp32(self) -> tuple[str, ...]:
        """What stays in float32 by choice: the user's, and that of `precision="auto"`."""
        return self._options.keep_fp32

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        on_layer: OnLayer | None = None,
    ) -> dict[str, Array]:
        """Tensors by name in; NumPy arrays by name out, in the model's order.

        `out` gives buffers, by name, that receive some or all of the outputs. `on_layer` is called
        after the run with each layer's name and output, in the source's order.
        """
        execute = self._execute if on_layer is None else functools.partial(self._inspect, on_layer)
        return self._by_name(execute, inputs, out)

    def export_onnx(self, path: StrPath) -> None:
        """Write the lowered graph as plain ONNX, for a stock `popart.InferenceSession`.

        With free dimensions this, `save` and `report` are about the graph of the latest call.
        """
        export_onnx(self._current().model, path)

    def save(self, path: StrPath) -> None:
        """Write one `.ipub` file, which `ipu_bridge.load` opens without the source model."""
        archive.save(self._current(), path)

    def report(self) -> Report:
        """Estimated memory and speed on the target."""
        return self._current().report

    def close(self) -> None:
        """Release the IPUs and the loaded graphs. The model cannot be called afterwards."""
        with self._compile_lock, self._cache_lock:
            self._closed, self._latest, self._inspected = True, None, None
            self._programs.clear()
            self._device.release()

    def __repr__(self) -> str:
        inputs, outputs = self._signature.inputs, self._signature.outputs
        ports = " -> ".join(", ".join(map(str, specs)) for specs in (inputs, outputs))
        return f"<ipu_bridge.Model on {self._device.kind}: {ports}>"

    def _current(self) -> Executable:
        if self._executable is None:
            free = ", ".join(str(spec) for spec in self._signature.inputs if not spec.is_static)
            raise OptionError(
                f"The model is not compiled yet, since its inputs have free dimensions ({free}). "
                "Give input_shapes, or call it once."
            )
        return self._executable

    def _load(self) -> None:
        """Put a model of static shapes on its device now, and not at its first call."""
        count = self._options.micro_batches
        self._program(
            tuple(joined_shape(cast(Dims, s.shape), count) for s in self._signature.inputs)
        )

    def _execute(self, tensors: Sequence[Any]) -> list[Array]:
        arrays = list(map(TensorSpec.checked, self._signature.inputs, tensors))
        shapes = tuple([array.shape() for array in arrays])
        latest = self._latest
        if latest is None or latest[0] != shapes or self._closed:
            self._latest = latest = (shapes, self._program(shapes))
        return latest[1].run(arrays)

    def _inspect(self, on_layer: OnLayer, tensors: Sequence[Any]) -> list[Array]:
        arrays = list(map(TensorSpec.checked, self._signature.inputs, tensors))
        program = self._program(tuple(array.shape() for array in arrays))
        with self._compile_lock:
            if self._inspected is None or self._inspected[0] is not program:
                self._inspected = (program, LayerProgram(program.executable, self._device))
            exposing = self._inspected[1]
        results, layers = exposing.run(arrays)
        for layer, array in layers.items():
            on_layer(layer.name, array)
        return results

    def _cached(self, shapes: Shapes) -> Program | None:
        with self._cache_lock:
            if self._closed:
                raise DeviceError("The model is closed.")
            if shapes in self._programs:
                self._programs.move_to_end(shapes)
            return self._programs.get(shapes)

    def _program(self, call_shapes: Shapes) -> Program:
        shapes = micro_batch_shapes(self._signature.inputs, call_shapes, self._options)
        program = self._cached(shapes)
        if program is None:
            with self._compile_lock:
                program = self._cached(shapes) or self._new_program(shapes)
        self._executable = program.executable
        return program

    def _new_program(self, shapes: Shapes) -> Program:
        if self._programs:
            _log.warning(
                "Compiling again for the new input shapes %s. On an IPU that takes minutes; "
                "pad inputs to a few fixed shapes.",
                dict(zip(self._input_names, shapes, strict=True)),
            )
        try:
            program = Program(self._compile(shapes), self._device)
        except CompileError as error:
            # Only now: exporters also give one name to dimensions that may well differ.
            if conflict := self._signature.conflict(shapes):
                raise InputError(f"{conflict} {self._takes()}") from error
            raise
        with self._cache_lock:
            self._programs[shapes] = program
            if len(self._programs) > MAX_CACHED_SHAPES:
                self._programs.popitem(last=False)
        return program
