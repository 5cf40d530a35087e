"""A `torch.nn.Module` or `ExportedProgram` as a source, captured with torch's own ONNX exporter."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.frontends.binding import Binding
from ipu_bridge.frontends.comparison import difference, distance, varied
from ipu_bridge.frontends.eager import as_array
from ipu_bridge.frontends.live import LiveSource
from ipu_bridge.frontends.torch.eager_module import EagerModule
from ipu_bridge.frontends.torch.export_forms import export_forms
from ipu_bridge.frontends.torch.exported_graph import (
    mark_strict_lookups,
    mark_unordered_ties,
    name_tensors,
    read_and_run,
)
from ipu_bridge.frontends.torch.scopes import mark_scopes
from ipu_bridge.frontends.torch.translations import TRANSLATIONS

_TOLERANCE = 1e-3  # of the largest value; the two runs use different kernels
_NUDGE = 1e-6  # of each value, and at least its last place
_NUDGED_RUNS = 3
_SLACK = 4  # times what a nudge moves a result
_EXPORT_FAILS = "torch.onnx.export cannot export it"
_WHAT_EXPORTS = "The exporter needs the `torch` extra, and a forward that torch.export takes."


class ModuleSource(LiveSource):
    _eager: EagerModule
    _runs_optimizer = True

    def __init__(self, given: Any, example_inputs: Any, input_shapes: Any) -> None:
        if isinstance(given, torch.export.ExportedProgram):
            eager = EagerModule(given.module())
            eager.label = type(given).__name__
            signature = _signature_of(given, eager.model)
            if example_inputs is None and not input_shapes and given.example_inputs:
                args, kwargs = given.example_inputs
                example_inputs = dict(zip(signature.parameters, args, strict=False)) | kwargs
        elif isinstance(given, torch.jit.ScriptModule):
            raise OptionError("torch.export cannot take TorchScript. Give the module it came from.")
        elif any(map(torch.nn.parameter.is_lazy, (*given.parameters(), *given.buffers()))):
            raise OptionError("The module is lazy, and has no weights yet. Call it once first.")
        else:
            eager, signature = self._eager_of(given), inspect.signature(given.forward)
        super().__init__(eager, signature, example_inputs, input_shapes)

    def _eager_of(self, module: Any) -> EagerModule:
        return EagerModule(module)

    def _eager_in(self, training: bool) -> EagerModule:
        return self._eager

    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        eager = self._eager_in(training)
        probes = {name: varied(example) for name, example in examples.items()}
        expected = self._run_eagerly(probes, training)
        with eager.in_modes(_EXPORT_FAILS, _WHAT_EXPORTS), eager.restored(self.state):
            exported = self._exported(eager, examples)
            model, captured = read_and_run(exported, probes, training)
        if captured is None:  # the next best is the program that the ONNX was translated from
            with eager.running(), eager.restored(self.state):
                results = exported.exported_program.module()(*map(eager.tensor, probes.values()))
                captured = list(map(as_array, results))
        self._compare(eager, captured, expected, probes)
        self._annotate(model.graph, exported, list(examples), eager)
        return model

    def _exported(self, eager: EagerModule, examples: Mapping[str, Array]) -> Any:
        with _quietly():
            return torch.onnx.export(
                _Flat(eager, self._binding, list(self.state)),
                tuple(map(eager.tensor, examples.values())),
                dynamo=True,
                verbose=False,
                # It folds, merges and drops weights.
                optimize=self._runs_optimizer and not self._is_trained,
                custom_translation_table=TRANSLATIONS,
            )

    @staticmethod
    def _annotate(graph: ir.Graph, exported: Any, inputs: list[str], eager: EagerModule) -> None:
        mark_scopes(graph, exported.exported_program)
        name_tensors(graph, inputs, eager.model)
        mark_strict_lookups(graph)
        mark_unordered_ties(graph)

    def _compare(
        self,
        eager: EagerModule,
        captured: Sequence[Array],
        expected: Sequence[Array],
        probes: Mapping[str, Array],
    ) -> None:
        fault = difference(captured, expected, _TOLERANCE, self.state)
        if fault:
            slack = self._rounding_slack(eager, probes, expected)
            fault = difference(captured, expected, _TOLERANCE, self.state, slack)
        if fault:
            raise eager.refusal(
                f"torch's export differs from the live module: {fault}",
                "The export fixes what forward computes outside torch, and can drop writes through "
                "`.data` or NumPy; use torch's operations there.",
            )

    def _rounding_slack(
        self, eager: EagerModule, probes: Mapping[str, Array], expected: Sequence[Array]
    ) -> list[float]:
        """How far rounding can move each result, as at a tie or after a cancellation.

        It is measured by nudging the inputs and the weights. A random result can be anywhere.
        """
        rng = np.random.default_rng(0)
        if eager.is_random:
            return [np.inf] * len(expected)
        moved = [0.0] * len(expected)
        weights = {
            key: as_array(x) for key, x in eager.model.named_parameters() if key not in probes
        }
        for _ in range(_NUDGED_RUNS):
            nudged = {name: _nudged(x, rng) for name, x in {**weights, **probes}.items()}
            try:
                run = eager.run(self._binding, nudged, {*weights, *self.state})
            except CompileError:  # a nudge can leave the range that forward accepts
                continue
            results = [*run.results, *(run.written.get(key, nudged[key]) for key in self.state)]
            for index, (got, wanted) in enumerate(zip(results, expected, strict=False)):
                if got.shape == wanted.shape:
                    moved[index] = max(moved[index], distance(got, wanted))
        return [_SLACK * size for size in moved]

    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        raise OptionError("The module was not trained, so it has no weights to write back.")


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """A module with only tensors as arguments and results. Its state is the last of both."""

    def __init__(self, eager: EagerModule, binding: Binding, state: Sequence[str]) -> None:
        super().__init__()
        self.module, self.training = eager.model, False
        self._eager, self._binding, self._state = eager, binding, state

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        with export_forms(), self._eager.exporting():
            return self._results(tensors)

    def _results(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        names = self._binding.examples
        args, kwargs = self._binding.call_with(dict(zip(names, tensors, strict=False)))
        if not self._state:
            return tuple(self._eager.flattened(self.module(*args, **kwargs)))
        held = {key: x.clone() for key, x in zip(self._state, tensors[len(names) :], strict=True)}
        # It leaves in `held` whatever the forward assigns to those buffers.
        results = torch.func.functional_call(
            self.module, held, tuple(args), kwargs, tie_weights=False
        )
        return (*self._eager.flattened(results), *held.values())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Each export would log the operators of torchvision that it does not need."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _signature_of(program: Any, module: Any) -> inspect.Signature:
    """A program takes by keyword exactly the arguments that it was exported with by keyword."""
    spec = program.call_spec.in_spec
    args, kwargs = spec.unflatten([None] * spec.num_leaves)
    names = list(inspect.signature(module.forward).parameters)[: len(args)]
    parameter = inspect.Parameter
    positional = [parameter(name, parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return inspect.Signature([*positional, *(parameter(n, parameter.KEYWORD_ONLY) for n in kwargs)])


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    if array.dtype.kind in "biu":
        return array
    size = max(_NUDGE, torch.finfo(getattr(torch, array.dtype.name)).eps)
    noise = rng.uniform(-size, size, array.shape)
    return np.asarray(array * (1 + noise)).astype(array.dtype)
