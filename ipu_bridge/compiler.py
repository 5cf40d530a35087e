"""`compile`: from a source model and the user's arguments to a `Model`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from ipu_bridge import frontends
from ipu_bridge.dialect.values import Array, Dims
from ipu_bridge.errors import OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.signature import Signature, TensorSpec
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.lowering.specialize import chosen_outputs, host_dtype
from ipu_bridge.model import Model, Shapes, checked_input
from ipu_bridge.options import Options, as_shape, names
from ipu_bridge.runtime import devices


def compile(
    source: Any,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    example_inputs: Any = None,
    constant_inputs: Mapping[str, Any] | None = None,
    outputs: str | Sequence[str] | None = None,
    precision: str = "fp32",
    keep_fp32: str | Iterable[str] | None = None,
    device: str = "auto",
) -> Model:
    """Lower a model to the graph that PopART accepts, ready to run.

    With static shapes this compiles at once. With free dimensions it compiles at the first call,
    and again for each new shape.

    Args:
        source: the path of an ONNX file or of a Paddle file, prefix or folder; ONNX as bytes or a
            ModelProto; a `paddle.nn.Layer`; or a `torch.nn.Module`.
        input_shapes: shapes by input name, to fix free dimensions.
        example_inputs: tensors, in order or by name, whose shapes do the same.
        constant_inputs: tensors by input name, built into the graph; they leave the signature.
        outputs: names of tensors at which to end the model, in place of its own outputs.
        precision: "fp32", or "fp16" to compute in half precision.
        keep_fp32: node names and operator types that stay in float32 under "fp16".
        device: "auto", "ipu", "ipu_model" or "simulator".
    """
    options = Options(precision, names("keep_fp32", keep_fp32), names("outputs", outputs))
    chosen = devices.choose(device)
    model = frontends.read(source, example_inputs, input_shapes, options.outputs)
    if frontends.is_live(source):  # it was captured at these shapes
        example_inputs = input_shapes = None
    declared = {
        value.name or "": replace(_declared(value), dtype=host_dtype(value, "input"))
        for value in model.graph.inputs
    }
    constants = _constants(declared, constant_inputs)
    specs = {name: spec for name, spec in declared.items() if name not in constants}
    inputs = _with_shapes(specs, input_shapes, example_inputs)

    def build(shapes: Shapes) -> Executable:
        lowered = lower(model, dict(zip(specs, shapes, strict=True)), constants, options)
        ports = (tuple(TensorSpec(*p) for p in side) for side in (lowered.inputs, lowered.outputs))
        return Executable(lowered.model, Signature(*ports), options)

    if all(spec.is_static for spec in inputs):
        executable = build(tuple(cast(Dims, spec.shape) for spec in inputs))
        return Model(executable.signature, chosen, executable)
    results = tuple(map(_declared, chosen_outputs(model.graph, options.outputs)))
    return Model(Signature(inputs, results), chosen, build)


def _declared(value: ir.Value) -> TensorSpec:
    def size(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None  # some exporters write -1 for a free dimension
        return dim.value

    shape = None if value.shape is None else tuple(map(size, value.shape))
    return TensorSpec(value.name or "", shape, value.dtype.numpy() if value.dtype else None)


def _by_input(option: str, given: Any, specs: Mapping[str, TensorSpec]) -> Mapping[str, Any]:
    takes = f"The model takes {', '.join(map(str, specs.values())) or 'no inputs'}."
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"{option} must be a dict by input name. {takes}")
    for name in given or ():
        if name not in specs:
            raise OptionError(f"{option} names the unknown input {name!r}. {takes}")
    return given or {}


def _constants(specs: Mapping[str, TensorSpec], given: Any) -> dict[str, Array]:
    constants = {}
    for name, tensor in _by_input("constant_inputs", given, specs).items():
        constants[name] = np.array(checked_input(specs[name], tensor).numpy())
        if fault := specs[name].mismatch(constants[name].shape):
            raise OptionError(f"constant_inputs: the input {name!r} {fault}.")
    return constants


def _with_shapes(
    specs: Mapping[str, TensorSpec], input_shapes: Any, examples: Any
) -> tuple[TensorSpec, ...]:
    option, shapes = "input_shapes", _by_input("input_shapes", input_shapes, specs)
    if examples is not None:
        if shapes:
            raise OptionError("Give input_shapes or example_inputs, not both.")
        option, shapes = "example_inputs", _example_shapes(specs, examples)
    fixed = dict(specs)
    for name, given in shapes.items():
        shape = as_shape(name, given)
        if fault := specs[name].mismatch(shape):
            raise OptionError(f"{option}: the input {name!r} {fault}.")
        fixed[name] = replace(specs[name], shape=shape)
    return tuple(fixed.values())


def _example_shapes(specs: Mapping[str, TensorSpec], examples: Any) -> dict[str, Dims]:
    if not isinstance(examples, Mapping):
        tensors = examples if isinstance(examples, tuple | list) else [examples]
        if len(tensors) != len(specs):
            raise OptionError(
                f"example_inputs has {len(tensors)} tensors; the model's inputs are {list(specs)}."
            )
        examples = dict(zip(specs, tensors, strict=True))
    named = _by_input("example_inputs", examples, specs)
    return {name: checked_input(specs[name], tensor).shape() for name, tensor in named.items()}


