"""The object that `compile` returns."""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ipu_bridge.dialect.values import Array
from ipu_bridge.errors import CompileError, InputError, OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.executable.signature import Shapes, Signature, TensorSpec
from ipu_bridge.files import StrPath
from ipu_bridge.planner.report import Report
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.layers import LayerProgram
from ipu_bridge.runtime.program import Program
from ipu_bridge.tensors import from_numpy_like

MAX_CACHED_SHAPES = 8

_log = logging.getLogger("ipu_bridge")


class Model:
    """A compiled model, made by `ipu_bridge.compile`. It may be called from several threads."""

    def __init__(
        self,
        signature: Signature,
        device: Device,
        executable: Executable | Callable[[Shapes], Executable],
    ) -> None:
        self._signature = signature
        self._device = device
        self._input_names = tuple(spec.name for spec in signature.inputs)
        self._output_names = tuple(spec.name for spec in signature.outputs)
        self._compile = (lambda _: executable) if isinstance(executable, Executable) else executable
        self._executable = executable if isinstance(executable, Executable) else None
        self._programs: OrderedDict[Shapes, Program] = OrderedDict()
        self._latest: tuple[Shapes, Program] | None = None
        self._inspected: tuple[Shapes, LayerProgram] | None = None
        self._cache_lock = threading.Lock()
        self._compile_lock = threading.Lock()

    @property
    def signature(self) -> Signature:
        """The names, shapes and dtypes of the inputs and outputs."""
        return self._signature

    @property
    def device(self) -> Device:
        """Where the model runs: `device.kind` is "ipu", "ipu_model" or "simulator"."""
        return self._device

    @property
    def keep_fp32(self) -> tuple[str, ...]:
        """What stays in float32 by choice: the user's, and that of `precision="auto"`."""
        return self._current().options.keep_fp32

    def run(
        self, inputs: Mapping[str, Any], *, on_layer: Callable[[str, Array], object] | None = None
    ) -> dict[str, Array]:
        """Tensors by name in; NumPy arrays by name out, in the model's order.

        `on_layer` is called after the run with each layer's name and output, in the source's order.
        """
        return dict(
            zip(self._output_names, self._execute(self._in_order(inputs), on_layer), strict=False)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One output or a tuple, of the same kind of tensor as the first input."""
        tensors: Sequence[Any] = args
        if kwargs or len(args) != len(self._input_names):
            named = dict(zip(self._input_names, args, strict=False))
            if len(named) < len(args):
                raise InputError(f"Got {len(args)} inputs. {self._takes()}")
            if twice := named.keys() & kwargs.keys():
                raise InputError(f"The input {twice.pop()!r} is given twice. {self._takes()}")
            tensors = self._in_order(named | kwargs)
        results = self._execute(tensors)
        if tensors:
            results = list(map(from_numpy_like(tensors[0]), results))
        return results[0] if len(results) == 1 else tuple(results)

    def export_onnx(self, path: StrPath) -> None:
        """Write the lowered graph as plain ONNX, for a stock `popart.InferenceSession`.

        With free dimensions, this is the graph of the latest call.
        """
        export_onnx(self._current().model, path)

    def report(self) -> Report:
        """Estimated memory and speed on the target. With free dimensions, of the latest call."""
        return self._current().report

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

    def _takes(self) -> str:
        return f"The model takes {', '.join(map(str, self._signature.inputs)) or 'no inputs'}."

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(
                f"Expected a dict of inputs, got {type(inputs).__name__}. {self._takes()}"
            )
        tensors = [inputs[name] for name in self._input_names if name in inputs]
        if not len(inputs) == len(tensors) == len(self._input_names):
            unknown = [f"Unknown input {n!r}." for n in inputs if n not in self._input_names]
            missing = [f"Missing input {n!r}." for n in self._input_names if n not in inputs]
            raise InputError(" ".join([*unknown, *missing, self._takes()]))
        return tensors

    def _execute(
        self, tensors: Sequence[Any], on_layer: Callable[[str, Array], object] | None = None
    ) -> list[Array]:
        arrays = list(map(TensorSpec.checked, self._signature.inputs, tensors))
        shapes = tuple([array.shape() for array in arrays])
        latest = self._latest
        if latest is None or latest[0] != shapes:
            self._latest = latest = (shapes, self._program(shapes))
            self._executable = latest[1].executable
        if on_layer is None:
            return latest[1].run(arrays)
        with self._compile_lock:
            if self._inspected is None or self._inspected[0] != shapes:
                self._inspected = (shapes, LayerProgram(latest[1].executable, self._device))
            program = self._inspected[1]
        results, layers = program.run(arrays)
        for layer, array in layers.items():
            on_layer(layer.name, array)
        return results

    def _cached(self, shapes: Shapes) -> Program | None:
        with self._cache_lock:
            if shapes in self._programs:
                self._programs.move_to_end(shapes)
            return self._programs.get(shapes)

    def _compiled(self, shapes: Shapes) -> Executable:
        try:
            return self._compile(shapes)
        except CompileError as error:
            # Only now: exporters also give one name to dimensions that may well differ.
            if conflict := self._signature.conflict(shapes):
                raise InputError(f"{conflict} {self._takes()}") from error
            raise

    def _program(self, shapes: Shapes) -> Program:
        if program := self._cached(shapes):
            return program
        for spec, shape in zip(self._signature.inputs, shapes, strict=True):
            if fault := spec.mismatch(shape):
                raise InputError(f"The input {spec.name!r} {fault}.")
        with self._compile_lock:
            if program := self._cached(shapes):
                return program
            if self._programs:
                _log.warning(
                    "Compiling again for the new input shapes %s. On an IPU that takes minutes; "
                    "pad inputs to a few fixed shapes.",
                    dict(zip(self._input_names, shapes, strict=True)),
                )
            program = Program(self._compiled(shapes), self._device)
            with self._cache_lock:
                self._programs[shapes] = program
                if len(self._programs) > MAX_CACHED_SHAPES:
                    self._programs.popitem(last=False)
            return program
