"""One served model: from a request's body to its answer's."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ipu_bridge.compilation import Compilation
from ipu_bridge.compiler import model_of
from ipu_bridge.dialect.values import Array
from ipu_bridge.errors import InputError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.model import Model
from ipu_bridge.runtime.batching import call_spec, micro_batch_shapes
from ipu_bridge.runtime.devices import Device
from ipu_bridge.serving import protocol
from ipu_bridge.serving.batcher import Batcher
from ipu_bridge.serving.limits import MAX_STEPS_PER_REQUEST, Limits, Rejection, ShapeBudget
from ipu_bridge.serving.metrics import Metrics

VERSION = "1"
_LARGE_BYTES = 2**18  # above this, coding a message leaves the event loop
_T = TypeVar("_T")


class Endpoint:
    def __init__(
        self,
        name: str,
        source: Compilation | Executable,
        device: Device,
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self.name = name
        if isinstance(source, Compilation) and source.static_shapes is None:
            budget = ShapeBudget(source.build, limits.max_shapes)
            self.model = Model(source.declared_signature, source.options, device, budget)
        else:
            self.model = model_of(source, device)
            self.model._load()  # so that "ready" is true
        self._options, signature = source.options, self.model.signature
        self._inputs = {spec.name: call_spec(spec, self._options) for spec in signature.inputs}
        self._outputs = {spec.name: call_spec(spec, self._options) for spec in signature.outputs}
        self._step_rows = (self._options.batch_size or 0) * self._options.micro_batches
        self._batcher = Batcher(
            self.model.run, self._step_rows, limits, metrics.batches.labels(name).observe
        )
        metrics.queued.labels(name).set_function(lambda: len(self._batcher.waiting))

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
                "batch_size": self._options.batch_size,
                "batches_per_step": self._options.micro_batches,
            },
        }

    async def infer(self, body: bytes, json_length: str | None) -> tuple[bytes, dict[str, str]]:
        message, inputs = await _sized(
            len(body), protocol.unpack, body, json_length, "inputs", self._inputs
        )
        is_binary, fields = (
            self._wanted(message),
            {"model_name": self.name, "model_version": VERSION},
        )
        if "id" in message:
            if not isinstance(message["id"], str):
                raise InputError('"id" must be a string.')
            fields["id"] = message["id"]
        del message  # its lists of numbers are far larger than the tensors
        results = await self._batcher.submit(self._in_order(inputs))
        wanted = {name: results[name] for name in is_binary}
        binary = {name for name, flag in is_binary.items() if flag}
        size = sum(x.nbytes * (1 if name in binary else 32) for name, x in wanted.items())
        return await _sized(size, protocol.pack, fields, "outputs", wanted, binary)

    def _in_order(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """With the checks that concern the inputs together."""
        ordered = {name: inputs[name] for name in self._inputs}
        for name, x in ordered.items():
            if not x.size and not self._inputs[name].is_static:
                raise InputError(f"The input {name!r} is empty: its shape is {x.shape}.")
        if self._step_rows:
            shapes, most = (
                tuple(x.shape for x in ordered.values()),
                self._step_rows * MAX_STEPS_PER_REQUEST,
            )
            micro_batch_shapes(self.model.signature.inputs, shapes, self._options)
            if shapes[0][0] > most:
                raise Rejection(413, f"The input {next(iter(ordered))!r} has over {most:,} rows.")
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


async def _sized(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    return (
        await asyncio.to_thread(function, *arguments)
        if size > _LARGE_BYTES
        else function(*arguments)
    )
