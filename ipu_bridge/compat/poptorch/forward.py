"""The user's forward, as a module that takes and returns only tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.nn.modules.batchnorm import _NormBase

from ipu_bridge.compat.poptorch.arguments import Call
from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.compat.poptorch.implicit_casts import ImplicitCasts
from ipu_bridge.compat.poptorch.mixed_precision import WeightsAsInputs
from ipu_bridge.compat.poptorch.structures import require_no_hidden_tensors, tensors_in
from ipu_bridge.compat.poptorch.tracing import Trace, tracing
from ipu_bridge.compat.poptorch.weights import weights_of
from ipu_bridge.frontends.attributes import Attributes, joined
from ipu_bridge.frontends.source import Provider, Source

Modes = Mapping[torch.nn.Module, bool]  # whether each part of a model is in training mode


class Forward:
    """One call of a model on a micro-batch, which can be repeated on other tensors.

    A first run in plain torch shows what it returns and what it writes to. What the user's code
    raises there reaches the user unchanged.
    """

    trace: Trace  # of the first run
    results: Any  # of the first run
    written_inputs: list[int]  # by their positions among the call's tensors
    written_weights: list[str]
    statistics: set[str]  # those of the written weights that belong to normalizations

    def __init__(self, model: torch.nn.Module, modes: Modes, call: Call) -> None:
        self.model, self._modes, self._call = model, modes, call
        weights = weights_of(model)
        if any(map(torch.nn.parameter.is_lazy, weights.values())):
            raise Error("The module is lazy, and has no weights yet. Call it once first.")
        self.weight_shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        names = {id(tensor): name for name, tensor in weights.items()}
        # Each place that holds a weight, with its name there and the first of its names.
        self._slots = [
            (table, key, joined(path, key), names[id(tensor)])
            for path, part in model.named_modules()
            for table in (part._parameters, part._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]
        self._first_values: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        require_no_hidden_tensors((call.args, call.kwargs), "arguments")
        self._run_first(weights)
        require_no_hidden_tensors(self.results, "results")
        self.result_shapes = [tuple(tensor.shape) for tensor in tensors_in(self.results)]

    @property
    def examples(self) -> dict[str, torch.Tensor]:
        return self.inputs(self._call.tensors, 1)

    def inputs(self, tensors: Sequence[torch.Tensor], count: int) -> dict[str, torch.Tensor]:
        """A call's tensors by name. A call without any gets one, which counts the micro-batches."""
        tensors = tensors or [torch.zeros(count)]
        return {f"input/{index}": tensor.detach() for index, tensor in enumerate(tensors)}

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        weights: Mapping[str, torch.Tensor],
        context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> tuple[Trace, list[torch.Tensor]]:
        """The trace, and the tensors of the results, the written inputs and what is printed."""
        inputs = [x.clone() if i in self.written_inputs else x for i, x in enumerate(inputs)]
        with self._holding(weights), context():
            trace, results = self._traced(inputs)
        require_no_hidden_tensors(results, "results")  # only an export tells what `item` gave
        written = [inputs[index] for index in self.written_inputs]
        return trace, [*tensors_in(results), *written, *(own.tensor for own in trace.printed)]

    def _traced(self, inputs: Sequence[torch.Tensor]) -> tuple[Trace, Any]:
        call = self._call.with_tensors(inputs)
        with WeightsAsInputs(), ImplicitCasts(), tracing() as trace:
            return trace, self.model(*call.args, **call.kwargs)

    @contextlib.contextmanager
    def _holding(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Give the model its modes and these weights, and afterwards undo what was assigned."""
        attributes = Attributes(list(self.model.named_modules()))
        try:
            for part, is_training in self._modes.items():
                part.training = is_training
            for table, key, _, name in self._slots:
                if name in weights:
                    table[key] = weights[name]
            for table, key, value in self._first_values:
                table[key] = value.clone()
            yield
        finally:
            attributes.restore()

    def _run_first(self, weights: Mapping[str, torch.Tensor]) -> None:
        inputs = [_Copy(tensor) for tensor in self._call.tensors]
        copies = {name: _Copy(tensor) for name, tensor in weights.items()}
        # A tensor that is neither a parameter nor a buffer is a constant, with its first value.
        plain = [
            (vars(part), key, value._version, value.detach().clone())
            for part in self.model.modules()
            for key, value in vars(part).items()
            if isinstance(value, torch.Tensor) and not value.is_inference()
        ]
        held = {name: copy.tensor for name, copy in copies.items()}
        with self._holding(held), torch.random.fork_rng(devices=[]), torch.no_grad():
            self.trace, self.results = self._traced([copy.tensor for copy in inputs])
            self._require_same_weights(held)
        self._first_values = [
            (table, key, value)
            for table, key, version, value in plain
            if table[key]._version != version
        ]
        self.written_inputs = [index for index, copy in enumerate(inputs) if copy.is_written]
        # A normalization leaves no sign of a write that happens to change no value.
        statistics = {
            id(buffer)
            for part in self.trace.layers
            if isinstance(part, _NormBase) and self._modes.get(part)
            for buffer in part.buffers()
        }
        self.statistics = {name for name, x in weights.items() if id(x) in statistics}
        self.written_weights = [
            name for name, copy in copies.items() if name in self.statistics or copy.is_written
        ]

    def _require_same_weights(self, held: Mapping[str, torch.Tensor]) -> None:
        buffers = {id(part._buffers) for part in self.model.modules()}
        for table, key, path, name in self._slots:
            kind = "Buffer" if id(table) in buffers else "Parameter"
            if table.get(key) is None:
                raise Error(f"{kind} {path} is removed from the model by its forward. Keep it.")
            if table[key] is not held[name]:
                raise Error(
                    f"{kind} {path} is reassigned within the model's forward. Write to it in "
                    f"place, as with self.{key}.copy_(value)."
                )


class _Copy:
    """A copy of a tensor that tells whether it has been written to."""

    def __init__(self, original: torch.Tensor) -> None:
        self._original, self.tensor = original.detach(), original.detach().clone()
        if isinstance(original, torch.nn.Parameter):
            self.tensor = torch.nn.Parameter(self.tensor, original.requires_grad)
        self._version = self.tensor._version

    @property
    def is_written(self) -> bool:
        now, before = self.tensor, self._original
        if now._version != self._version or now.shape != before.shape:
            return True
        return not ((now == before) | (now.isnan() & before.isnan())).all()  # as through `.data`


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """The base of what is exported. It shares the model's parts, which so keep their names."""

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        self.__dict__.update({name: getattr(forward.model, name) for name in shared})
        self._users_forward = forward
        self.__class__ = type(type(forward.model).__name__, (type(self),), {})  # for errors

    def train(self, mode: bool = True) -> Self:
        """The modes are the user's, and an export must not change them."""
        return self


class Captured(Provider):
    """An exported model, which can be compiled many times."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def _as_source(self, example_inputs: Any, input_shapes: Any) -> Source:
        return self.source
