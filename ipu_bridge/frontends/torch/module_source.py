"""A `torch.nn.Module` or `ExportedProgram` as a source, captured with torch's own ONNX exporter."""

from __future__ import annotations

import inspect
import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.frontends.binding import Binding
from ipu_bridge.frontends.comparison import difference, distance, varied
from ipu_bridge.frontends.eager import as_array
from ipu_bridge.frontends.live import LiveSource
from ipu_bridge.frontends.onnx import reader
from ipu_bridge.frontends.torch.eager_module import EagerModule

_TOLERANCE = 1e-3  # of the largest value; the two runs use different kernels
_NUDGE = 1e-6  # of each value, and at least its last place
_NUDGED_RUNS = 3
_SLACK = 4  # times what a nudge moves a result
_STRICT_LOOKUPS = ("torch.ops.aten.embedding.", "torch.ops.aten.index_select.")
_EXPORT_FAILS = "torch.onnx.export cannot export it"
_WHAT_EXPORTS = "The exporter needs the `torch` extra, and a forward that torch.export takes."


class ModuleSource(LiveSource):
    _eager: EagerModule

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
            eager, signature = EagerModule(given), inspect.signature(given.forward)
        super().__init__(eager, signature, example_inputs, input_shapes)

    def _capture(self, examples: Mapping[str, Array], training: bool) -> ir.Model:
        eager = self._eager
        probes = {name: varied(example) for name, example in examples.items()}
        expected = self._run_eagerly(probes)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            with eager.in_eval_mode(_EXPORT_FAILS, _WHAT_EXPORTS), eager.restored(self.state):
                exported = torch.onnx.export(
                    _Flat(eager, self._binding, list(self.state)),
                    tuple(map(eager.tensor, examples.values())),
                    path,
                    dynamo=True,
                    verbose=False,
                )
            captured = _run_onnx(path, probes)
            model = reader.from_file(path)
        if captured is None:  # the next best is the program that the ONNX was translated from
            with eager.running(), eager.restored(self.state):
                results = exported.exported_program.module()(*map(eager.tensor, probes.values()))
                captured = list(map(as_array, results))
        self._compare(captured, expected, probes)
        _name_inputs(model.graph, list(examples))
        _drop_prefix(model.graph, "module.")
        _mark_strict_lookups(model.graph)
        return model

    def _compare(
        self, captured: Sequence[Array], expected: Sequence[Array], probes: Mapping[str, Array]
    ) -> None:
        fault = difference(captured, expected, _TOLERANCE, self.state)
        if fault:
            slack = self._rounding_slack(probes, expected)
            fault = difference(captured, expected, _TOLERANCE, self.state, slack)
        if fault:
            raise self._eager.refusal(
                f"torch's export differs from the live module: {fault}",
                "The export fixes what forward computes outside torch, and can drop writes through "
                "`.data` or NumPy; use torch's operations there.",
            )

    def _rounding_slack(
        self, probes: Mapping[str, Array], expected: Sequence[Array]
    ) -> list[float]:
        """How far rounding can move each result, as at a tie or after a cancellation.

        It is measured by nudging the inputs and the weights. A random result can be anywhere.
        """
        eager, rng = self._eager, np.random.default_rng(0)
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
        raise OptionError("A torch module is not trained here, so it has no weights to write back.")


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """A module with only tensors as arguments and results. Its state is the last of both."""

    def __init__(self, eager: EagerModule, binding: Binding, state: Sequence[str]) -> None:
        super().__init__()
        self.module, self.training = eager.model, False
        self._eager, self._binding, self._state = eager, binding, state

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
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


def _signature_of(program: Any, module: Any) -> inspect.Signature:
    """A program takes by keyword exactly the arguments that it was exported with by keyword."""
    spec = program.call_spec.in_spec
    args, kwargs = spec.unflatten([None] * spec.num_leaves)
    names = list(inspect.signature(module.forward).parameters)[: len(args)]
    parameter = inspect.Parameter
    positional = [parameter(name, parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return inspect.Signature([*positional, *(parameter(n, parameter.KEYWORD_ONLY) for n in kwargs)])


def _run_onnx(path: Path, feeds: Mapping[str, Array]) -> list[Array] | None:
    """What ONNX Runtime gives for the file, or None if it cannot run it."""
    try:
        options = quiet_session_options(threads=0, optimize=False)
        options.add_session_config_entry("session.disable_prepacking", "1")  # it runs only once
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [spec.name for spec in session.get_inputs()]
        return session.run(None, dict(zip(names, feeds.values(), strict=True)))
    except Exception:  # a missing kernel, or a dtype that it lacks: they share no other base
        return None


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    if array.dtype.kind in "biu":
        return array
    size = max(_NUDGE, torch.finfo(getattr(torch, array.dtype.name)).eps)
    noise = rng.uniform(-size, size, array.shape)
    return np.asarray(array * (1 + noise)).astype(array.dtype)


def _name_inputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """A tensor that has an input's name, as torch calls a product `mul`, gives way to it."""
    others = [
        *graph.initializers.values(),
        *(v for node in graph.all_nodes() for v in node.outputs),
    ]
    taken = {*names, *(value.name for value in others)}
    for value in others:
        if value.name in names:
            numbered = (f"{value.name}_{number}" for number in itertools.count(1))
            value.name = next(name for name in numbered if name not in taken)
            taken.add(value.name)
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def _mark_strict_lookups(graph: ir.Graph) -> None:
    """ONNX's Gather counts a negative index from the end, where these operators raise an error."""
    for node in graph.all_nodes():
        translated = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
        if node.op_type == "Gather" and any(name in translated for name in _STRICT_LOOKUPS):
            marks.REFUSES_NEGATIVES.set(node, True)


def _drop_prefix(graph: ir.Graph, prefix: str) -> None:
    """Give the weights their names in the user's module, and not in the one around it."""
    taken = {value.name for value in graph.inputs} | graph.initializers.keys()
    taken |= {value.name for node in graph.all_nodes() for value in node.outputs}
    for name, value in list(graph.initializers.items()):
        if name.removeprefix(prefix) not in taken:
            value.name = name.removeprefix(prefix)
