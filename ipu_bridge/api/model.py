"""The object that `compile` and `load` return."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from ipu_bridge.api.state import State
from ipu_bridge.api.submissions import Submissions
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.files import StrPath
from ipu_bridge.base.forks import in_forked_child
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.errors import InputError, NotCopyable, OptionError, reporting_host_faults
from ipu_bridge.executable import archive
from ipu_bridge.executable.executable import MAIN, Executable, Variant
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.executable.popart_model import popart_model
from ipu_bridge.inspection.layer_outputs import LayerOutputs
from ipu_bridge.interface.calling import Callee
from ipu_bridge.interface.rows import Step
from ipu_bridge.interface.signature import Shapes, TensorSpec
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.report.text import host_work
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.runner import Build, Runner

OnLayer = Callable[[str, Array], object]
_log = logging.getLogger("ipu_bridge")


class _Call(NamedTuple):
    """How calls of one set of shapes are run."""

    shapes: Shapes
    run: Step


class Model(Callee):
    """Made by `ipu_bridge.compile` or `ipu_bridge.load`. It may be called from several threads."""

    def __init__(self, executable: Executable, device: Device, build: Build | None = None) -> None:
        entry = executable.entries[MAIN]
        super().__init__(entry.signature, entry.convention)
        self._runner, self._batching = Runner(executable, device, build), entry.batching
        is_settled = bool(entry.variants) or not entry.batching.is_stateful
        self._state = State(self._runner.session, executable.variables if is_settled else None)
        self._variant = entry.variants[-1] if entry.variants else None  # that of the latest call
        self._submissions = Submissions()
        self._latest: _Call | None = None
        self._inspected: LayerOutputs | None = None
        self._inspection_lock = threading.Lock()
        in_forked_child(self, Model._after_fork)
        self._has_warned_of_padding = self._has_warned_of_host = False
        if self._variant:
            self._warn_of_host(self._variant)
        if device.kind == "offline":
            if not entry.variants:
                raise OptionError(
                    'device="offline" needs the shapes. Give input_shapes, batch_size or buckets.'
                )
            self._compile_for_device()

    @property
    def device(self) -> Device:
        """Where the model runs: `device.kind` is "ipu", "ipu_model", "offline" or "simulator"."""
        return self._runner.device

    @property
    def keep_fp32(self) -> tuple[str, ...]:
        """What stays in float32 by choice: the user's, and that of `precision="auto"`."""
        return tuple(self._runner.options["keep_fp32"])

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

    @reporting_host_faults
    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Queue a call, and return a future of what `run` returns. Calls run in this order.

        Names, dtypes and shapes are checked at once, and the inputs are copied, so the caller may
        reuse them. With eight calls unfinished, this waits for the oldest.
        """
        arrays = list(map(TensorSpec.checked, self._signature.inputs, self._in_order(inputs)))
        self._runner.require_open()
        self._runner.variant(MAIN, self._batching.shapes_for(tuple(x.shape() for x in arrays)))
        copies = {n: x.numpy().copy() for n, x in zip(self._input_names, arrays, strict=True)}
        return self._submissions.add(functools.partial(self.run, copies))

    def reset_state(self) -> None:
        """Give the state its first value again: zeros, or `initial_state`."""
        self._submissions.wait()
        self._state.reset()

    @reporting_host_faults
    def read_state(self) -> dict[str, Array]:
        """Copies of the state, by the names of its inputs."""
        self._submissions.wait()
        return self._state.read()

    @reporting_host_faults
    def write_state(self, values: Mapping[str, Any]) -> None:
        """Replace some or all of the state, by the names of its inputs."""
        self._submissions.wait()
        self._state.write(values)

    @reporting_host_faults
    def export_onnx(self, path: StrPath) -> None:
        """Write the lowered graph as plain ONNX, for a stock `popart.InferenceSession`.

        Of several shapes, this and `report` are about that of the latest call, or else the largest.
        """
        variant = self._current()
        if variant.uses_host:
            raise OptionError(
                "Part of the model runs on the host, so it is not one graph for PopART. Use save, "
                "or compile with host_fallback=False to see where outputs= could end it."
            )
        variables = self._runner.executable(MAIN, variant).variables
        export_onnx(popart_model(variant.device_segments[0], variables), path)

    @reporting_host_faults
    def save(self, path: StrPath) -> None:
        """Write every compiled shape to one `.ipub` file, which `ipu_bridge.load` opens."""
        archive.save(self._runner.executable(MAIN, self._current()), path)

    def report(self) -> Report:
        """Estimated memory and speed on the target."""
        return self._current().report

    def close(self) -> None:
        """Finish the submitted calls, then release the IPUs and the loaded graphs for good."""
        try:
            self._submissions.close()
        finally:
            self._release()

    def __repr__(self) -> str:
        inputs, outputs = self._signature.inputs, self._signature.outputs
        ports = " -> ".join(", ".join(map(str, specs)) for specs in (inputs, outputs))
        return f"<ipu_bridge.Model on {self.device.kind}: {ports}>"

    def __reduce__(self) -> NoReturn:
        raise NotCopyable(
            "A Model cannot be pickled or copied, since it holds a device. Write it with save(), "
            "and open that file with ipu_bridge.load."
        )

    def _release(self) -> None:
        try:
            self._runner.close()
        finally:
            self._latest = self._inspected = None

    def _after_fork(self) -> None:
        self._inspection_lock = threading.Lock()
        self._latest = self._inspected = None

    def _current(self) -> Variant:
        if self._variant is None:
            free = ", ".join(str(spec) for spec in self._signature.inputs if not spec.is_static)
            raise OptionError(
                f"The model is not compiled yet, since its inputs have free dimensions ({free}). "
                "Give input_shapes, or call it once."
            )
        return self._variant

    def _load(self) -> None:
        """Put what is compiled on its device now, and not at the first call."""
        self._compile_for_device()
        self.device.reserve()

    def _compile_for_device(self) -> None:
        for shapes in self._runner.entries[MAIN].by_shapes:
            self._runner.step(MAIN, shapes)

    @reporting_host_faults
    def _execute(self, tensors: Sequence[Any]) -> list[Array]:
        arrays = list(map(TensorSpec.checked, self._signature.inputs, tensors))
        shapes = tuple([x.shape() for x in arrays])
        if self._batching.is_stateful:
            self._submissions.wait()
        call = self._latest
        if call is None or call.shapes != shapes or self._runner.is_closed:
            variant = self._prepared(shapes)
            step = self._runner.step(MAIN, variant.signature.input_shapes)
            self._latest = call = _Call(shapes, self._adapted(step, shapes, variant))
            self._variant = variant
        return call.run(arrays)

    def _inspect(self, on_layer: OnLayer, tensors: Sequence[Any]) -> list[Array]:
        results, layers = self._results_and_layers(tensors)
        for layer, array in layers.items():
            on_layer(layer.name, array)
        return results

    @reporting_host_faults
    def _results_and_layers(self, tensors: Sequence[Any]) -> tuple[list[Array], dict[Layer, Array]]:
        arrays = list(map(TensorSpec.checked, self._signature.inputs, tensors))
        shapes = tuple([x.shape() for x in arrays])
        if self._batching.is_stateful:
            self._submissions.wait()
        variant, rows = self._prepared(shapes), self._batching.step_rows
        if rows and shapes[0][0] != rows:  # a layer's first axis need not be the batch
            raise InputError(f"With batch_size, layers are shown for exactly {rows} rows.")
        with self._inspection_lock:
            if self._inspected is None or self._inspected.variant is not variant:
                self._inspected = LayerOutputs(variant, self._runner.session)
            exposing, layers = self._inspected, {}

        def step(inputs: Sequence[IArray]) -> list[Array]:
            results, found = exposing.run(inputs)
            layers.update(found)
            return results

        self._variant, self._latest = variant, None
        return self._adapted(step, shapes, variant)(arrays), layers

    def _results_in_advance(self, tensors: Sequence[Any]) -> Sequence[TensorSpec]:
        batching = self._batching
        if not batching.is_stateful:
            return ()
        call = tuple(x.shape() for x in map(TensorSpec.checked, self._signature.inputs, tensors))
        variant = self._runner.variant(MAIN, batching.shapes_for(call))
        shapes = enumerate(variant.signature.output_shapes)
        kept = (batching.unpadded_shape(call, i, shape, variant.cuts) for i, shape in shapes)
        return [
            batching.call_spec(replace(spec, shape=shape))
            for spec, shape in zip(variant.signature.outputs, kept, strict=True)
        ]

    def _prepared(self, call: Shapes) -> Variant:
        """The variant for a call, with variables of its shapes in the session."""
        self._runner.require_open()
        shapes = self._batching.shapes_for(call)
        if self._batching.is_stateful:
            self._state.settle(self._runner.initial_variables(MAIN, shapes))
            if (
                shapes != self._batching.micro_batch_shapes(call)
                and not self._has_warned_of_padding
            ):
                self._has_warned_of_padding = True
                _log.warning(
                    "A call with state was padded to its bucket. Unless the model masks the "
                    "padding, the state has gone through it too."
                )
        variant = self._runner.variant(MAIN, shapes)
        self._warn_of_host(variant)
        return variant

    def _warn_of_host(self, variant: Variant) -> None:
        if variant.report.on_host and not self._has_warned_of_host:
            self._has_warned_of_host = True
            _log.warning("%s", " ".join(map(str.strip, host_work(variant.report).splitlines())))

    def _adapted(self, step: Step, call: Shapes, variant: Variant) -> Step:
        if self._batching.is_stateful:
            initial = self._runner.initial_variables(MAIN, variant.signature.input_shapes)
            step = self._state.carrying(step, initial)
        return self._batching.adapted(step, call, variant.signature.outputs, variant.cuts)
