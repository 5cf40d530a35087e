"""What to compile from a source: the user's arguments, checked against its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipu_bridge.base.checks import as_shape
from ipu_bridge.base.dtypes import NARROWER, Array, Dims
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.base.options import Options
from ipu_bridge.base.tensors import IArray
from ipu_bridge.compiler.other_sizes import with_overridden_sizes_free
from ipu_bridge.errors import OptionError
from ipu_bridge.executable.ports import to_device
from ipu_bridge.frontends.source import Source, declared_spec
from ipu_bridge.interface.arguments import by_input, tensors_by_name, with_shapes
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.bucketing import bucketed_dimensions, checked_pad_values
from ipu_bridge.interface.signature import TensorSpec

_DATA_ROWS = "rows"  # the key for a number of rows that depends on the data and has no name


class State(NamedTuple):
    """An input that an output of the call before feeds."""

    spec: TensorSpec  # with the shape that the user gave it, or else as declared
    output: str | int
    initial: Array | None


@dataclass(frozen=True)
class Request:
    """Everything that building needs beside the source and the shapes. It is never changed."""

    options: Options
    declared: Mapping[str, TensorSpec]  # the inputs that a call takes, as the source declares them
    given_shapes: Mapping[str, Dims]  # by `input_shapes` or the examples
    batching: Batching  # with those inputs as the user's arguments have fixed them
    constants: Mapping[str, Array]
    state: Mapping[str, State]
    examples: Mapping[str, Array]
    dump: Path | None
    row_buckets: tuple[int, ...] = ()  # for a number of rows that depends on the data
    chosen: Mapping[str, Any] = field(default_factory=dict)  # the options that `optimize` set

    @property
    def has_free_batch(self) -> bool:
        return bool(self.declared) and all(s.has_free_batch for s in self.declared.values())

    @property
    def may_split_rows(self) -> bool:
        """Whether every call that works would also work with `batch_size`, going by its inputs."""
        batching = self.batching
        firsts = {spec.shape[0] if spec.shape else () for spec in batching.inputs}
        is_bucketed = any(axis == 0 for each in batching.dimensions for _, axis in each.axes)
        is_one_size = len(firsts) == 1 and firsts.isdisjoint({(), 0})
        return is_one_size and not (self.state or self.row_buckets or is_bucketed)

    def common_rows(self, shapes: Mapping[str, Any]) -> int | None:
        """The first dimension, if these shapes give the same one to every input."""
        firsts = {(shapes.get(name) or (None,))[0] for name in self.declared}
        rows = firsts.pop() if len(firsts) == 1 else None
        return rows if isinstance(rows, int) else None

    def with_batch_size(self, rows: int) -> Request:
        """The request that the same arguments make with `batch_size`."""
        inputs = tuple(spec.with_size(0, rows) for spec in self.batching.inputs)
        batching = replace(self.batching, inputs=inputs, batch_size=rows)
        return replace(self, options=replace(self.options, batch_size=rows), batching=batching)

    def with_options(self, **changes: Any) -> Request:
        options = replace(self.options, **changes)
        batching = replace(self.batching, micro_batches=options.micro_batches)
        return replace(self, options=options, batching=batching)


def make_request(
    source: Source,
    options: Options,
    input_shapes: Any = None,
    example_inputs: Any = None,
    constant_inputs: Any = None,
    initial_state: Any = None,
    dump: StrPath | None = None,
    examples_option: str = "example_inputs",
) -> Request:
    """`examples_option` is what the user called the examples."""
    specs = {spec.name: spec for spec in source.inputs}
    constants = _tensors("constant_inputs", specs, constant_inputs)
    specs = {name: spec for name, spec in specs.items() if name not in constants}
    feeding = {name: carried.output for name, carried in source.state.items()}
    feeding_outputs = {**feeding, **by_input("state", specs, options.state)}
    declared = {name: spec for name, spec in specs.items() if name not in feeding_outputs}

    if source.example_shapes is not None:  # a live model was opened with them
        examples = {name: x for name, x in source.examples.items() if name in specs}
        shapes = {name: shape for name, shape in source.example_shapes.items() if name in specs}
    else:
        examples = _examples(examples_option, specs, declared, example_inputs)
        given = by_input("input_shapes", specs, input_shapes).items()
        shapes = {name: as_shape(name, shape) for name, shape in given}
        shapes |= {name: x.shape for name, x in examples.items()}
    option = examples_option if examples else "input_shapes"
    if source.allows_other_sizes:
        declared = with_overridden_sizes_free(declared, shapes, options)
        specs = with_overridden_sizes_free(specs, shapes, Options()) | declared

    carried = {name: specs[name] for name in feeding_outputs}
    initial = {name: own.initial for name, own in source.state.items()}
    initial |= _tensors("initial_state", carried, initial_state)
    for name, data in initial.items():
        to_device(IArray(data), name, NARROWER.get(data.dtype, data.dtype))
    state_shapes = {name: shape for name, shape in shapes.items() if name in carried}
    carried = with_shapes(option, carried, state_shapes | {n: x.shape for n, x in initial.items()})
    state = {n: State(carried[n], output, initial.get(n)) for n, output in feeding_outputs.items()}
    _check_state(state, options)

    shapes = {name: shape for name, shape in shapes.items() if name in declared}
    inner = [key for key in options.buckets if _is_inner(key, source, declared, options)]
    outer = replace(options, buckets={k: v for k, v in options.buckets.items() if k not in inner})
    batching = _batching(declared, shapes, option, source.default_rows, outer, bool(state))
    row_buckets = tuple(sorted({size for key in inner for size in options.buckets[key]}))
    folder = None if dump is None else as_path(dump)
    return Request(
        options, declared, shapes, batching, constants, state, examples, folder, row_buckets
    )


def _is_inner(
    key: str | int, source: Source, declared: Mapping[str, TensorSpec], options: Options
) -> bool:
    """Whether a key of `buckets` means a dimension inside the model, and none of its inputs."""
    if not options.host_fallback:
        return False
    if isinstance(key, int):
        return key == 0 and not any(spec.has_free_batch for spec in declared.values())
    if any(key in (spec.shape or ()) for spec in declared.values()):
        return False
    if key == _DATA_ROWS or source.example_shapes is not None:
        return key == _DATA_ROWS
    values = (value for node in source.graph({}).graph for value in node.outputs)
    return any(key in (declared_spec(value).shape or ()) for value in values if value.shape)


def _tensors(option: str, specs: Mapping[str, TensorSpec], given: Any) -> dict[str, Array]:
    """Copies of the tensors that an option gives by name."""
    arrays = tensors_by_name(option, specs, by_input(option, specs, given))
    with_shapes(option, specs, {name: array.shape for name, array in arrays.items()})
    return {name: np.array(array) for name, array in arrays.items()}


def _examples(
    option: str, specs: Mapping[str, TensorSpec], called: Mapping[str, TensorSpec], given: Any
) -> dict[str, Array]:
    """Examples in order may leave out the state, as a call does."""
    length = len(given) if isinstance(given, tuple | list) else 1
    leaves_out_state = not isinstance(given, Mapping) and length == len(called)
    return tensors_by_name(option, called if leaves_out_state else specs, given)


def _check_state(state: Mapping[str, State], options: Options) -> None:
    if state and options.replicas > 1:
        raise OptionError(
            "state needs replicas=1, since only one replica's variables can be read and written. "
            "Compile a model for each stream, or give the streams as rows of a batch."
        )
    if state and options.batch_size and options.batches_per_step > 1:
        raise OptionError(
            "With state, batch_size is the number of streams, and batches_per_step would be steps "
            "of each. Give one or the other, and input_shapes for the rest."
        )


def _batching(
    declared: Mapping[str, TensorSpec],
    shapes: Mapping[str, Dims],
    option: str,
    default_rows: Mapping[str, int],
    options: Options,
    is_stateful: bool,
) -> Batching:
    rows, inputs = options.batch_size, dict(declared)
    if rows and not declared:
        raise OptionError("The model has no inputs to take rows from. Leave out batch_size.")
    if rows:  # before the shapes, so that a fixed batch is blamed and not they
        inputs = {name: _with_rows(spec, rows) for name, spec in inputs.items()}
        shapes = {name: (rows, *shape[1:]) for name, shape in shapes.items()}
    inputs = with_shapes(option, inputs, shapes)
    for name, default in default_rows.items():
        if name in inputs and not inputs[name].is_static:
            inputs[name] = _with_rows(inputs[name], rows or default)
    dimensions, specs = bucketed_dimensions(
        list(declared.values()), list(inputs.values()), options.buckets
    )
    for dimension in dimensions:
        if rows and any(axis == 0 for _, axis in dimension.axes):
            raise OptionError(f"batch_size and the buckets for {dimension} both set the rows.")
    pad_values = checked_pad_values(specs, dimensions, options.pad_values)
    return Batching(specs, options.micro_batches, rows, dimensions, pad_values, is_stateful)


def _with_rows(spec: TensorSpec, rows: int) -> TensorSpec:
    if spec.shape is None:
        return spec
    if not spec.has_free_batch and spec.shape[:1] != (rows,):
        raise OptionError(
            f"batch_size={rows} does not fit the input {spec}. Export the model with a free first "
            "dimension, or fix an input that has no batch with constant_inputs."
        )
    return spec.with_size(0, rows)
