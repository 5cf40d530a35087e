"""Turn pairs of an input and an output into variables that stay on the device."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, I32, Array, Dims, DType
from ipu_bridge.base.options import Options
from ipu_bridge.compiler.probing import output_shapes, with_constants
from ipu_bridge.compiler.request import Request, State
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.dialect.operators.record import KernelKind
from ipu_bridge.dialect.state_updates import is_unchanged
from ipu_bridge.dialect.values import dims, dtype, new_constant, new_value, onnx_code
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.source import Source
from ipu_bridge.interface.signature import Signature

_HELD_DTYPES = (F32, F16, I32)  # a variable of another type is held as int32


def feeding_outputs(graph: ir.Graph, request: Request) -> dict[str, str]:
    """For each input of the state, the name of the source's tensor that feeds it."""
    if not request.state:
        return {}
    outputs = list(request.options.outputs) or [value.name or "" for value in graph.outputs]
    known = {*outputs, *(value.name or "" for node in graph for value in node.outputs)}
    found: dict[str, str] = {}
    for name, (_, output, _) in request.state.items():
        if output not in known and str(output).isdecimal() and int(output) < len(outputs):
            output = outputs[int(output)]
        if output not in known:
            near = difflib.get_close_matches(str(output), known - {*outputs}, n=2)
            raise OptionError(
                f"state: the model has no output {output!r} to feed {name!r}. Give the name or "
                f"position of one of {outputs + near}."
            )
        if output in found.values():
            raise OptionError(f"state: the output {output!r} cannot feed two inputs.")
        found[name] = str(output)
    return found


def with_state_outputs(options: Options, graph: ir.Graph, feeding: Mapping[str, str]) -> Options:
    """The options for lowering: the tensors that feed the state are outputs, and go by name."""
    if not feeding:
        return options
    results = options.outputs or [value.name or "" for value in graph.outputs]
    return replace(options, outputs=(*results, *feeding.values()), state=feeding)


def state_shapes(source: Source, request: Request, shapes: Mapping[str, Dims]) -> dict[str, Dims]:
    """The shapes of the state, given those of the other inputs."""
    if not request.state:
        return {}
    guesses = list(_guesses(request, shapes))
    for guess in guesses if len(guesses) > 1 else ():
        if _is_stable(source, request, {**shapes, **guess}):
            return guess
    return guesses[0]


def _guesses(request: Request, shapes: Mapping[str, Dims]) -> Iterator[dict[str, Dims]]:
    """Where names do not settle it, the state's batch is one of the other inputs' free sizes."""
    bucketed = {place for dimension in request.batching.dimensions for place in dimension.axes}
    named: dict[str | None, int] = {}
    free_sizes = []
    for position, (name, spec) in enumerate(request.declared.items()):
        for axis, (declared, size) in enumerate(zip(spec.shape or (), shapes[name], strict=False)):
            if not isinstance(declared, int) and (position, axis) not in bucketed:
                named.setdefault(declared, size)
                free_sizes.append(size)
    named.pop(None, None)
    rows = request.options.batch_size
    example_rows = next((shape[0] for shape in request.given_shapes.values() if shape), rows)
    if rows and example_rows != rows:  # the state was given for another batch, on some axis
        ranks = [len(state.spec.shape or ()) for state in request.state.values()]
        for axis in range(max(ranks)):
            yield {
                name: _rebatched(_sized(state, named, rows), state, example_rows, rows, axis)
                for name, state in request.state.items()
            }
    for batch in [rows] if rows or not free_sizes else dict.fromkeys(free_sizes):
        yield {name: _sized(state, named, batch) for name, state in request.state.items()}


def _sized(state: State, named: Mapping[str | None, int], batch: int | None) -> Dims:
    declared = state.spec.shape
    sizes = [size if isinstance(size, int) else named.get(size) for size in declared or ()]
    if declared is None or sizes.count(None) > (batch is not None):
        raise OptionError(
            f"state: cannot tell the shape of {state.spec}. Give it in input_shapes, or give a "
            "first value in initial_state."
        )
    return tuple((batch or 0) if size is None else size for size in sizes)


def _rebatched(shape: Dims, state: State, old: int | None, new: int, preferred: int) -> Dims:
    axes = [axis for axis, size in enumerate(shape) if size == old]
    if state.initial is not None or not axes:
        return shape
    axis = preferred if preferred in axes else axes[0]
    return (*shape[:axis], new, *shape[axis + 1 :])


def _is_stable(source: Source, request: Request, shapes: Mapping[str, Dims]) -> bool:
    """Whether the model takes these shapes, and gives its state back with the same."""
    own = output_shapes(source, request, shapes)
    if own is None:
        return False
    feeding = feeding_outputs(source.graph(with_constants(request, shapes)).graph, request)
    found = output_shapes(source, request, shapes, tuple(feeding.values()))
    return found == [shapes[name] for name in feeding]


def initial_values(request: Request, shapes: Mapping[str, Dims]) -> dict[str, Array]:
    return {
        name: np.zeros(shapes[name], spec.dtype) if initial is None else initial
        for name, (spec, _, initial) in request.state.items()
    }


def make_resident(graph: ir.Graph, ports: Signature, feeding: Mapping[str, str]) -> Signature:
    """Move the state's ports to the end of the graph's, and return the ports that remain."""
    inputs = {spec.name: spec for spec in ports.inputs}
    outputs = {spec.name: spec for spec in ports.outputs}
    reads = dict(zip((n for n, s in inputs.items() if not s.is_empty), graph.inputs, strict=True))
    gives = dict(zip((n for n, s in outputs.items() if not s.is_empty), graph.outputs, strict=True))
    views = _views_of(graph, (reads[name] for name in feeding if name in reads))
    for name, output in feeding.items():
        before, after = inputs.pop(name), outputs.pop(output)
        if (before.shape, before.dtype) != (after.shape, after.dtype) or before.is_empty:
            raise OptionError(
                f"state: the output {after} cannot feed the input {before}. A state keeps one "
                "dtype and one shape, which is not empty."
            )
        graph.inputs.remove(reads[name])
        graph.outputs.remove(gives[output])
        g = Builder(graph, [Origin(name, "state")])
        variable, update = _as_variable(g, reads[name], gives[output], gives[output] in views)
        graph.inputs.append(variable)
        graph.outputs.append(update)
    return Signature(tuple(inputs.values()), tuple(outputs.values()))


def _as_variable(
    g: Builder, old: ir.Value, new: ir.Value, may_alias: bool
) -> tuple[ir.Value, ir.Value]:
    """The input and output as PopART can copy one to the other."""
    held = dtype(old) if dtype(old) in _HELD_DTYPES else I32
    if dtype(new) != held:  # half precision may have rounded only one of the two
        new = _emit(g, "Cast", [new], held)
    elif may_alias and not is_unchanged(old, new):
        # PopART updates variables in any order, so a view of one could be read after it changed.
        # It removes an Identity, but not this.
        one = new_constant(np.ones((), held), f"{old.name}/one")
        g.graph.register_initializer(one)
        new = _emit(g, "Mul", [new, one], held)
    if dtype(old) == held:
        return old, new
    variable = new_value(held, dims(old), old.name)
    g.move_before(g.graph[0])
    old.replace_all_uses_with(_emit(g, "Cast", [variable], dtype(old)))
    return variable, new


def _emit(g: Builder, op_type: str, operands: list[ir.Value], element: DType) -> ir.Value:
    attrs = {"to": onnx_code(element)} if op_type == "Cast" else {}
    (result,) = g.emit(op_type, operands, attrs, [(element, dims(operands[0]))])
    result.name = f"{operands[0].name}/state/{op_type}"
    return result


def _views_of(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    found = set(values)
    for node in graph:
        is_view = OPERATORS[node.op_type].kernel in (KernelKind.VIEW, KernelKind.RESIZE)
        if is_view and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
