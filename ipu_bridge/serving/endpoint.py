"""One served model: from a request's body to its answer's."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ipu_bridge.api.model import Model
from ipu_bridge.base.collector import rare_collections
from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.executable.executable import MAIN, Executable
from ipu_bridge.interface.signature import Shapes
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.runner import Build
from ipu_bridge.serving import protocol
from ipu_bridge.serving.batcher import Batcher
from ipu_bridge.serving.limits import (
    JSON_VALUE_BYTES,
    MAX_STEPS_PER_REQUEST,
    Allowance,
    Limits,
    Rejection,
    ShapeBudget,
)
from ipu_bridge.serving.metrics import Metrics

VERSION = "1"
_LARGE_BYTES = 2**18  # above this, coding a message leaves the event loop
_MAX_ID_LENGTH = 4096
_KEPT_HEADS, _KEPT_HEAD_BYTES = 64, 4096
# One thread, so that only one large message at a time is held as Python objects.
_CODER = ThreadPoolExecutor(1)
_T = TypeVar("_T")


class Endpoint:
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
        self.name, self._limits, entry = name, limits, executable.entries[MAIN]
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
        self._budget = None if build is None else ShapeBudget(build, entry, limits.max_shapes)
        self.model = Model(executable, device, self._budget)
        self.model._load()  # so that "ready" is true
        self._batching, signature = entry.batching, entry.signature
        self._inputs = {spec.name: entry.batching.call_spec(spec) for spec in signature.inputs}
        self._outputs = {spec.name: entry.batching.call_spec(spec) for spec in signature.outputs}
        self._step_rows = entry.batching.step_rows
        # Binary requests mostly repeat their JSON. What it said, by its text and the body's length:
        self._heads: dict[tuple[bytes, int], tuple[protocol.Layout, dict[str, bool]]] = {}
        self._fields = {"model_name": name, "model_version": VERSION}
        self._row_bytes: dict[Shapes, int] = {}  # of all results, by the shapes of one input row
        self._batcher = Batcher(
            self.model.run,
            self._batch_axes,
            self._step_rows,
            limits,
            metrics.batches.labels(name).observe,
        )
        metrics.queued.labels(name).set_function(lambda: len(self._batcher.waiting))

    @property
    def is_ready(self) -> bool:
        """False after a fault of the IPUs that loading the model again does not clear."""
        return not self.model.device.fault

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": f"ipu_bridge_{self.model.device.kind}",
            "inputs": list(map(protocol.describe, self._inputs.values())),
            "outputs": list(map(protocol.describe, self._outputs.values())),
            # For our own client: names of dimensions, and ranks that are not known.
            "ipu_bridge": {
                "signature": self.model.signature.to_json(),
                "outputs_are_exact": not self._budget,  # or only what the source declares
                "batch_size": self._batching.batch_size,
                "batches_per_step": self._batching.micro_batches,
            },
        }

    async def infer(
        self,
        body: bytes,
        json_length: str | None,
        memory: Allowance,
        is_abandoned: Callable[[], bool],
    ) -> tuple[bytes, dict[str, str]]:
        """`memory` is that of all answers."""
        inputs, is_binary, fields = await _sized(len(body), self._decoded, body, json_length)
        skip = bool(self._step_rows)
        rows = len(next(iter(inputs.values()))) if skip else 1
        kind = tuple([x.shape[skip:] for x in inputs.values()])
        if kind not in self._row_bytes:
            # A shape that will not be run need not wait to hear so.
            shapes = self._batching.shapes_for(tuple(x.shape for x in inputs.values()))
            if self._budget:
                self._budget.check(shapes)
            if skip and rows > self._step_rows:  # one row shows how large the answer would be
                first = {name: x[:1] for name, x in inputs.items()}
                self._row_bytes[kind] = _bytes(await self._batcher.submit(first, is_abandoned))
        expected = rows * self._row_bytes.get(kind, 0)
        if expected > self._limits.max_answer_bytes:
            raise self._too_large(expected, f"The outputs for the inputs {list(inputs)}")
        memory.check(expected)
        memory.held += expected
        try:
            results = await self._batcher.submit(inputs, is_abandoned)
            if not expected:
                self._row_bytes[kind] = _bytes(results) // rows
            wanted, binary, size = {}, set(), 0
            for name, flag in is_binary.items():
                wanted[name] = x = results[name]
                size += x.nbytes if flag else x.size * JSON_VALUE_BYTES
                if flag:
                    binary.add(name)
            if size > self._limits.max_answer_bytes:
                raise self._too_large(size, f"The outputs {list(wanted)}")
            return await _sized(size, protocol.pack, fields, "outputs", wanted, binary)
        finally:
            memory.held -= expected

    def _batch_axes(self) -> dict[str, int]:
        return {spec.name: spec.batch_axis for spec in self.model._current().signature.outputs}

    def _too_large(self, size: int, subject: str) -> Rejection:
        return Rejection(
            413,
            f"{subject} take {size:,} bytes; the limit is {self._limits.max_answer_bytes:,}. Send "
            "fewer rows, and ask for binary data.",
        )

    def _decoded(
        self, body: bytes, json_length: str | None
    ) -> tuple[dict[str, Array], dict[str, bool], dict[str, str]]:
        """The inputs, the outputs wanted, and the answer's other fields."""
        end = protocol.json_end(body, json_length)
        head = (body[: min(end, _KEPT_HEAD_BYTES + 1)], len(body))
        if known := self._heads.get(head):
            inputs = protocol.unpack_like(body, end, known[0])
            return {name: inputs[name] for name in self._inputs}, known[1], self._fields
        most = self._limits.max_body_bytes // 8  # so that no dtype makes the tensors any larger
        if len(body) > _LARGE_BYTES and protocol.json_weight(body, json_length) > most:
            raise Rejection(
                413,
                f"The JSON has over {most:,} values and lists. Send the inputs "
                f"{list(self._inputs)} as binary data.",
            )
        message, inputs = protocol.unpack(body, json_length, "inputs", self._inputs)
        ordered, wanted = self._in_order(inputs), self._wanted(message)
        if (given := message.get("id")) is not None:
            if not isinstance(given, str) or len(given) > _MAX_ID_LENGTH:
                raise InputError(f'"id" must be a string of at most {_MAX_ID_LENGTH} characters.')
            return ordered, wanted, self._fields | {"id": given}
        if end <= _KEPT_HEAD_BYTES and end + _bytes(inputs) == len(body):  # all are binary
            if len(self._heads) >= _KEPT_HEADS:
                self._heads.clear()
            self._heads[head] = (tuple((n, x.dtype, x.shape) for n, x in inputs.items()), wanted)
        return ordered, wanted, self._fields

    def _in_order(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """With the checks that the signature alone does not make."""
        ordered = {name: inputs[name] for name in self._inputs}
        for name, x in ordered.items():
            # Having no bytes to send, it could claim any other dimensions.
            if not x.size and math.prod(filter(None, x.shape)) > self._limits.max_body_bytes:
                raise Rejection(413, f"The input {name!r} has too large a shape: {x.shape}.")
        if self._step_rows:
            shapes = tuple(x.shape for x in ordered.values())
            self._batching.micro_batch_shapes(shapes)
            first, most = next(iter(ordered)), self._step_rows * MAX_STEPS_PER_REQUEST
            if not shapes[0][0]:
                raise InputError(f"The input {first!r} has no rows.")
            if shapes[0][0] > most:
                raise Rejection(413, f"The input {first!r} has over {most:,} rows.")
        return ordered

    def _wanted(self, message: Mapping[str, Any]) -> dict[str, bool]:
        """The outputs asked for, and whether each in binary."""
        where = "The request"
        try:
            binary = bool(protocol.parameters(message).get("binary_data_output"))
            wanted = {}
            for entry in protocol.objects(message.get("outputs") or [], "outputs"):
                where = f"The output {entry['name'][:200]!r}"
                settings = protocol.parameters(entry)
                if entry["name"] not in self._outputs:
                    raise InputError(f"is unknown; the model has {list(self._outputs)}")
                if unknown := [
                    key for key, value in settings.items() if value and key != "binary_data"
                ]:
                    raise InputError(
                        f"has the parameter {unknown[0][:200]!r}, which is not supported"
                    )
                wanted[entry["name"]] = bool(settings.get("binary_data", binary))
        except InputError as error:
            raise InputError(f"{where} {str(error).rstrip('.')}.") from None
        return wanted or dict.fromkeys(self._outputs, binary)


def _bytes(tensors: Mapping[str, Array]) -> int:
    return sum(x.nbytes for x in tensors.values())


async def _sized(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    if size <= _LARGE_BYTES:
        return function(*arguments)
    try:
        return await asyncio.get_running_loop().run_in_executor(
            _CODER, _detached, function, arguments
        )
    finally:
        del arguments  # an error and its future hold each other, and so this frame


def _detached(function: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
    """A refusal's traceback would keep the parsed message until the collector next ran."""
    try:
        with rare_collections():  # it would walk the lists again and again as they are made
            return function(*arguments)
    except (InputError, Rejection) as error:
        refusal = error.with_traceback(None)
        refusal.__context__ = None
    del arguments
    raise refusal
