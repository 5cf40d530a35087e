"""One served model: tensors in, tensors out. It knows no protocol."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ipu_bridge.api.model import Model
from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.executable.executable import MAIN, Entry, Executable
from ipu_bridge.interface.signature import Shapes
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.runner import Build
from ipu_bridge.serving.batcher import Batcher, Tensors
from ipu_bridge.serving.limits import (
    MAX_STEPS_PER_REQUEST,
    Allowance,
    Limits,
    Rejection,
    ShapeBudget,
)
from ipu_bridge.serving.metrics import Metrics


class Endpoint:
    """`inputs` and `outputs` describe a whole call, which may have any number of rows."""

    def __init__(
        self,
        name: str,
        executable: Executable,
        build: Build | None,
        device: Device,
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        """`build` compiles the shapes that the executable lacks."""
        entry = executable.entries[MAIN]
        _require_servable(name, entry)
        self.name, self.batching, self._limits = name, entry.batching, limits
        self._budget = None if build is None else ShapeBudget(build, entry, limits.max_shapes)
        self.model = Model(executable, device, self._budget)
        self.model._load()  # so that "ready" is true
        self.inputs = {x.name: self.batching.call_spec(x) for x in entry.signature.inputs}
        self.outputs = {y.name: self.batching.call_spec(y) for y in entry.signature.outputs}
        self._row_bytes: dict[Shapes, int] = {}  # of all results, by the shapes of one input row
        self._batcher = Batcher(
            self.model.run,
            self._batch_axes,
            self.batching.step_rows,
            limits,
            metrics.batches.labels(name).observe,
        )
        metrics.queued.labels(name).set_function(lambda: len(self._batcher.waiting))

    @property
    def is_ready(self) -> bool:
        """False after a fault of the IPUs that loading the model again does not clear."""
        return not self.model.device.fault

    @property
    def outputs_are_exact(self) -> bool:
        """With free dimensions, they are only what the source declares."""
        return self._budget is None

    def close(self) -> None:
        self.model.close()

    async def infer(self, inputs: Tensors, answers: Allowance) -> Tensors:
        """All the outputs. Each input must be there, and agree with its entry in `self.inputs`."""
        inputs = self._checked(inputs)
        step_rows = self.batching.step_rows
        rows = len(next(iter(inputs.values()))) if step_rows else 1
        row_shapes = tuple(x.shape[1:] if step_rows else x.shape for x in inputs.values())
        if row_shapes not in self._row_bytes:
            # A shape that will not be run need not wait to hear so.
            shapes = self.batching.shapes_for(tuple(x.shape for x in inputs.values()))
            if self._budget:
                self._budget.check(shapes)
            if rows > step_rows > 0:  # one row shows how large the answer would be
                first = {name: x[:1] for name, x in inputs.items()}
                answer = await self._batcher.submit(first)
                self._row_bytes[row_shapes] = _bytes(answer)
        expected = rows * self._row_bytes.get(row_shapes, 0)
        self._limits.check_answer(expected, f"The outputs for the inputs {list(inputs)}")
        with answers.holding(expected):
            results = await self._batcher.submit(inputs)
        if not expected:
            self._row_bytes[row_shapes] = _bytes(results) // rows
        return results

    def _batch_axes(self) -> dict[str, int]:
        return {spec.name: spec.batch_axis for spec in self.model._current().signature.outputs}

    def _checked(self, inputs: Tensors) -> dict[str, Array]:
        """In the model's order, after the checks that one input's description cannot make."""
        ordered = {name: inputs[name] for name in self.inputs}
        for name, x in ordered.items():
            # Having no bytes to send, it could claim any other dimensions.
            if not x.size and math.prod(filter(None, x.shape)) > self._limits.max_body_bytes:
                raise Rejection(413, f"The input {name!r} has too large a shape: {x.shape}.")
        if self.batching.step_rows:
            shapes = tuple(x.shape for x in ordered.values())
            self.batching.micro_batch_shapes(shapes)
            first, most = next(iter(ordered)), self.batching.step_rows * MAX_STEPS_PER_REQUEST
            if not shapes[0][0]:
                raise InputError(f"The input {first!r} has no rows.")
            if shapes[0][0] > most:
                raise Rejection(413, f"The input {first!r} has over {most:,} rows.")
        return ordered


def _require_servable(name: str, entry: Entry) -> None:
    if entry.batching.is_stateful:
        raise OptionError(
            f"The model {name!r} keeps a state, which all clients would share. Serve it "
            "without state=, so that each client sends its own."
        )
    for spec in (*entry.signature.inputs, *entry.signature.outputs):
        is_known = spec.dtype is not None or not entry.variants
        if not is_known or (spec.dtype is not None and spec.dtype.kind == "O"):
            raise OptionError(
                f"The model {name!r} cannot be served: {spec.name!r} is not a tensor of "
                "numbers. End it at one with --outputs."
            )


def _bytes(tensors: Mapping[str, Array]) -> int:
    return sum(x.nbytes for x in tensors.values())
