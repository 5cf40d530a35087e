"""A model that is compiled for one call, which runs others like it."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from ipu_bridge import errors
from ipu_bridge.base.dtypes import Array
from ipu_bridge.compat.poptorch import anchors
from ipu_bridge.compat.poptorch.arguments import Call
from ipu_bridge.compat.poptorch.engine import Engine
from ipu_bridge.compat.poptorch.enums import CommGroupType, OutputMode
from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.compat.poptorch.forward import Forward, Modes
from ipu_bridge.compat.poptorch.hooks import compile_hooks
from ipu_bridge.compat.poptorch.inference import Inference
from ipu_bridge.compat.poptorch.logs import log_once
from ipu_bridge.compat.poptorch.optimizer_settings import Settings
from ipu_bridge.compat.poptorch.options import Options
from ipu_bridge.compat.poptorch.outputs import Selection, as_result, refuse_backward
from ipu_bridge.compat.poptorch.strategies import placed
from ipu_bridge.compat.poptorch.structures import rebuilt, tensors_in
from ipu_bridge.compat.poptorch.tracing import Printed
from ipu_bridge.compat.poptorch.training import Training
from ipu_bridge.compat.poptorch.weights import read_weights


@contextlib.contextmanager
def as_poptorch_errors() -> Iterator[None]:
    """Programs catch `poptorch.Error` for a model or a call that cannot be compiled or run."""
    try:
        yield
    except (errors.CompileError, errors.OptionError, errors.InputError, errors.FileError) as error:
        if isinstance(error, Error):
            raise
        raise Error(str(error)) from error


def micro_batches(options: Options) -> int:
    """How many a call's inputs hold. The replicas of an input group take the same one."""
    turns = options.device_iterations * options.Training.gradient_accumulation
    return turns * options.replication_factor // options.input_group_size


class Compiled:
    """Owns the engine, and goes between a call's structures and the engine's flat tensors."""

    engine: Engine

    def __init__(
        self,
        model: torch.nn.Module,
        modes: Modes,
        call: Call,
        options: Options,
        settings: Settings | None,
    ) -> None:
        """With an optimizer's `settings`, it trains."""
        started = time.perf_counter()
        self._options, replicas = options, options.replication_factor
        turns = options.device_iterations * options.Training.gradient_accumulation
        mode = OutputMode(options.output_mode)
        self._selection = Selection(mode, options.output_return_period, turns, replicas)
        self.updatable = options._Popart.options.get("updatableNamedBuffers") or ()
        if unknown := {*self.updatable} - dict(model.named_buffers()).keys():
            raise Error(f"updatableNamedBuffers: the model has no buffer {min(unknown)!r}.")
        self._first = call.without_data()
        self.anchored: dict[str, torch.Tensor] = {}
        with as_poptorch_errors(), torch.inference_mode(False), compile_hooks():
            self.example = call.first_micro_batch(micro_batches(options))
            self._forward = forward = Forward(model, modes, self.example)
            _require_one_value_each(forward, replicas, settings is not None)
            if forward.written_inputs and options.input_group_size > 1:
                raise Error("Replicas that share an input cannot write to it. Write to a clone.")
            if settings is None:
                self.engine = placed(forward.trace, lambda: Inference(forward, options))
            else:
                forward.trace.final_loss(tensors_in(forward.results))
                self.engine = placed(forward.trace, lambda: Training(forward, options, settings))
        if settings and any(own.wants_gradient for own in forward.trace.printed):
            log_once("ipu_print_tensor prints values, and no gradients.")
        anchors.require_known(options, self.tensor_names())
        self._anchors = {
            short: (name, self._anchor_selection(name, None if is_default else mode, period))
            for short, (name, is_default, mode, period) in options.anchored_tensors.items()
        }
        self.compilation_time = timedelta(seconds=time.perf_counter() - started)

    def tensor_names(self) -> list[str]:
        trained = self.engine.trained if isinstance(self.engine, Training) else ()
        return anchors.tensor_names(len(self.example.tensors), trained)

    def write(self, names: Collection[str] | None = None) -> None:
        """Copy these of the model's weights to the device, or all of them."""
        weights = read_weights(self._forward.model)
        for name, shape in self._forward.weight_shapes.items():
            if name not in weights or weights[name].shape != shape:
                raise Error(f"The model no longer has {name!r} of shape {shape}. Call destroy().")
        with as_poptorch_errors():
            self.engine.write(weights if names is None else {name: weights[name] for name in names})

    def run(self, call: Call) -> Any:
        tensors, forward = self._first.tensors_of(call), self._forward
        if self._options.input_group_size > 1:
            tensors = list(map(self._for_each_replica, tensors))
        count = self._selection.turns * self._selection.replicas
        with as_poptorch_errors():
            arrays = self.engine.run(forward.inputs(tensors, count))
        self.anchored = {
            short: self._anchored(name, selection, tensors)
            for short, (name, selection) in self._anchors.items()
        }
        results = list(map(self._selection.of, arrays, forward.result_shapes))
        for result in results:
            result.backward = refuse_backward
        others = iter(arrays[len(results) :])
        for written in (tensors[index] for index in forward.written_inputs):
            written.detach().copy_(torch.tensor(next(others)).reshape(written.shape))
        _print(forward.trace.printed, list(others), count)
        return rebuilt(forward.results, results)

    def _for_each_replica(self, tensor: torch.Tensor) -> torch.Tensor:
        """An input with each group's micro-batches repeated for its replicas."""
        size, replicas = self._options.input_group_size, torch.arange(self._selection.replicas)
        groups = len(replicas) // size
        is_strided = self._options.input_cgt == CommGroupType.Orthogonal
        each = torch.atleast_1d(tensor).unflatten(0, (self._selection.turns, groups, -1))
        return each[:, replicas % groups if is_strided else replicas // size].flatten(0, 2)

    def _anchor_selection(self, name: str, mode: OutputMode | None, period: int) -> Selection:
        selection = self._selection
        if mode not in (None, OutputMode.Default):
            selection = replace(selection, mode=mode, period=period)
        is_last = selection.mode == OutputMode.Final or selection.turns == 1
        if name.startswith(anchors.UPDATED) and not is_last:
            raise Error(f"anchorTensor: {name!r} is known only after a call. Use OutputMode.Final.")
        return selection

    def _anchored(
        self, name: str, selection: Selection, inputs: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        engine = self.engine
        if isinstance(engine, Training):
            if name == anchors.LOSS:
                return selection.of(engine.latest_losses(), ())
            if name.startswith(anchors.GRADIENT):
                gradients = engine.latest_gradients(name.removeprefix(anchors.GRADIENT))
                weight = self._forward.weight_shapes[name.removeprefix(anchors.GRADIENT)]
                return selection.of(gradients, weight)
            if name.startswith(anchors.UPDATED):
                updated = as_result(engine.read()[name.removeprefix(anchors.UPDATED)])
                if selection.replicas == 1:
                    return updated
                return torch.cat([torch.atleast_1d(updated)] * selection.replicas)
        index = self.tensor_names().index(name)
        given: Array = inputs[index].numpy(force=True)
        return selection.of(given, tuple(self.example.tensors[index].shape))


def _print(printed: Sequence[Printed], arrays: Sequence[Array], count: int) -> None:
    """Each micro-batch's values in turn, to where Poplar prints them."""
    for index in range(count if printed else 0):
        for own, array in zip(printed, arrays, strict=True):
            print(own.text_of(array.reshape(count, *own.tensor.shape)[index, ...]), file=sys.stderr)


def _require_one_value_each(forward: Forward, replicas: int, trains: bool) -> None:
    """A trainer keeps the first replica's statistics of a normalization, as PopTorch does."""
    written = [n for n in forward.written_weights if not (trains and n in forward.statistics)]
    if written and replicas > 1:
        raise Error(
            f"The model's forward updates {written[0]!r}, and broadcasting buffers between "
            "replicas is not supported, nor is a value for each. Use replicationFactor(1)."
        )
