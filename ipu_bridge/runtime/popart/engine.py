"""One segment, compiled by PopART."""

from __future__ import annotations

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I32, Array
from ipu_bridge.base.forks import never_free_in_child
from ipu_bridge.base.popart_options import check_for_state
from ipu_bridge.base.tensors import IArray
from ipu_bridge.dialect.state_updates import is_unchanged
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.executable.executable import Segment, weight_variable
from ipu_bridge.executable.onnx_export import export_onnx
from ipu_bridge.executable.popart_model import popart_model
from ipu_bridge.executable.popart_state import as_digits, from_digits
from ipu_bridge.executable.ports import as_held
from ipu_bridge.interface.rows import joined_shape
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart import instances, sdk, streams, tied_embeddings
from ipu_bridge.runtime.popart.cache import engine_folder
from ipu_bridge.runtime.popart.optimizers import DeviceOptimizer

# How PopART names an optimizer's state for a weight.
_OPTIMIZER_PREFIX = re.compile(r"^(Accl\d|Step)___")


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
        optimizer: DeviceOptimizer | None = None,
        options: Mapping[str, Any] | None = None,
        derived: Mapping[str, ir.Value] | None = None,
        **settings: Any,
    ) -> None:
        """`options` are PopART's, by dotted name. `settings` are further fields of the driver's.

        `derived` are tensors that PopART adds to the graph, by its names. They follow the results.
        """
        never_free_in_child(self)
        self._variables = variables
        self._inputs = [value.name for value in segment.streamed_inputs]
        self._result_count = len(anchors := segment.streamed_outputs)
        if not anchors:  # PopART needs one, so the smallest part of the state crosses to the host
            anchors = [min(segment.model.graph.outputs, key=lambda v: math.prod(dims(v)))]
        self._outputs = {value.name: (dims(value), dtype(value)) for value in anchors}
        self._outputs |= {name: (dims(v), dtype(v)) for name, v in (derived or {}).items()}
        self._result_count += len(derived or ())
        held = {weight_variable(name): value for name, value in segment.trained.items()}
        held |= {name: value for name, (value, _) in segment.carried.items()}
        # For each variable, PopART's name for it and its dtype there.
        self.tensors = {name: (value.name or "", dtype(value)) for name, value in held.items()}
        self._in_digits = [n for n in segment.state if segment.gradients and dtype(held[n]) == I32]
        unchanged = [old for old, new in segment.carried.values() if is_unchanged(old, new)]
        self.changes_variables = len(unchanged) < len(segment.state) or bool(segment.gradients)
        self._is_evaluating = bool(segment.trained) and not segment.gradients
        self._is_ahead = False  # of the host's copy of the variables
        self.placement = placement = segment.placement
        is_tied = optimizer is None and tied_embeddings.has_tied_embeddings(segment.model.graph)
        own = streams.options(segment, device.popart_options)
        own |= tied_embeddings.OPTIONS if is_tied else {}
        self._options = chosen = {**own, **(options or {}), **device.popart_options}
        if segment.state:
            check_for_state(chosen)
        defaults: dict[str, Any] = {
            "batches_per_step": placement.batches_per_step,
            "replicas": placement.replicas,
            "sharded": placement.ipus > 1,
            "pipelining": placement.pipelined,
            "partials": placement.partials,
            "constant_weights": optimizer is not None or not held,  # training ignores it
            "tied_gather": is_tied,
            "overlap": streams.overlaps(segment, device.popart_options),
            "options": {name: _words(value) for name, value in chosen.items()},
        }
        settings, graph = defaults | settings, popart_model(segment, variables)
        metadata = streams.input_metadata(segment) if settings["overlap"] else {}
        batches: int = settings["batches_per_step"]
        self._count = segment.micro_batches // placement.batches_per_step * batches
        training = {"optimizer": optimizer.compiled_in()} if optimizer else {}
        settings["cache_path"] = engine_folder(device, graph, bool(held), settings | training)
        fields = sdk.driver().Settings()
        for name, value in settings.items():
            setattr(fields, name, value)
        with _serialized(graph, metadata) as model:
            handle = device.for_compiling(placement)
            self.driver = instances.open_session(
                segment,
                model,
                list(self._outputs),
                handle,
                fields,
                optimizer and optimizer.for_driver(),
            )
        # PopART prunes what no result depends on, and then knows nothing of it.
        # An update keeps its state, so the absence of state that changes must stay an error.
        names = [*self._inputs, *(v.name for v in (*segment.trained.values(), *unchanged))]
        self._pruned = {name for name in names if not self.driver.has_tensor(name or "")}

    def run(self, inputs: Sequence[IArray]) -> list[Array]:
        results = {
            name: np.empty(joined_shape(shape, self._count), element)
            for name, (shape, element) in self._outputs.items()
        }
        named = zip(self._inputs, inputs, strict=True)
        self.driver.run({n: x for n, x in named if n not in self._pruned}, _wrapped(results))
        self._is_ahead = self.changes_variables
        return list(results.values())[: self._result_count]

    def push(self) -> None:
        """Give the device the host's variables."""
        arrays = self._for_device().items()
        self.driver.write_weights({n: IArray(x) for n, x in arrays if self._is_on_device(n)})
        self._is_ahead = False

    def pull(self) -> None:
        """Give the host the variables that the device has changed."""
        if self._is_ahead:
            self._variables.update(self._from_device())
            self._is_ahead = False

    def abandon(self) -> tuple[set[str], str]:
        """Give up the device's variables. Returns the lost ones, and what to tell the user."""
        was_ahead, self._is_ahead = self._is_ahead, False
        if was_ahead and self._is_evaluating:  # training goes on from the host's variables
            return set(), "What the latest evaluations wrote to the model's buffers is lost."
        if was_ahead:
            return set(self.tensors), "The state was on the IPU, and is lost."
        return set(), "The state is as it was before this call." if self.changes_variables else ""

    def _is_on_device(self, tensor: str) -> bool:
        return self._pruned.isdisjoint((tensor, _OPTIMIZER_PREFIX.sub("", tensor)))

    def _for_device(self) -> dict[str, Array]:
        arrays = {}
        for name, (tensor, element) in self.tensors.items():
            data = as_held(self._variables[name], element)
            arrays[tensor] = as_digits(data) if name in self._in_digits else data
        return arrays

    def _from_device(self) -> dict[str, Array]:
        tensors = [item for item in self.tensors.items() if self._is_on_device(item[1][0])]
        arrays = {
            name: np.empty(self._variables[name].shape, element) for name, (_, element) in tensors
        }
        arrays |= {name: np.empty((2, *arrays[name].shape), F32) for name in self._in_digits}
        self.driver.read_weights({tensor: IArray(arrays[name]) for name, (tensor, _) in tensors})
        arrays |= {name: from_digits(arrays[name]) for name in self._in_digits}
        return {name: arrays.get(name, self._variables[name]) for name in self.tensors}


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item).lower() if isinstance(item, bool) else str(item) for item in items]


def _wrapped(arrays: Mapping[Any, Array]) -> dict[str, IArray]:
    return {name: IArray(array) for name, array in arrays.items()}


@contextlib.contextmanager
def _serialized(model: ir.Model, metadata: Mapping[str, str]) -> Iterator[bytes]:
    """Weights past protobuf's limit stay in a file, which PopART reads while it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export_onnx(model, path, absolute=True)
        with path.open("ab") as file:  # protobuf merges messages that follow each other
            entries = [onnx.StringStringEntryProto(key=k, value=v) for k, v in metadata.items()]
            file.write(onnx.ModelProto(metadata_props=entries).SerializeToString())
        yield path.read_bytes()
