"""Match the user's shapes, examples and constants to a source model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.options import as_shape
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.errors import OptionError
from ipu_bridge.interface.signature import TensorSpec


def declared_spec(value: ir.Value) -> TensorSpec:
    def size(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None  # some exporters write -1 for a free dimension
        return dim.value

    shape = None if value.shape is None else tuple(map(size, value.shape))
    return TensorSpec(value.name or "", shape, value.dtype.numpy() if value.dtype else None)


def tensors_by_name(option: str, specs: Mapping[str, TensorSpec], given: Any) -> dict[str, Array]:
    """From a dict, or from one tensor or several in the inputs' order."""
    if given is not None and not isinstance(given, Mapping):
        tensors = given if isinstance(given, tuple | list) else [given]
        if len(tensors) != len(specs):
            raise OptionError(
                f"{option} has {len(tensors)} tensors; the model's inputs are {list(specs)}."
            )
        given = dict(zip(specs, tensors, strict=True))
    return {
        name: specs[name].checked(x).numpy() for name, x in by_input(option, specs, given).items()
    }


def constant_values(specs: Mapping[str, TensorSpec], given: Any) -> dict[str, Array]:
    option = "constant_inputs"
    arrays = tensors_by_name(option, specs, by_input(option, specs, given))
    with_shapes(option, specs, {name: array.shape for name, array in arrays.items()})
    return {name: np.array(array) for name, array in arrays.items()}


def with_shapes(option: str, specs: Mapping[str, TensorSpec], shapes: Any) -> dict[str, TensorSpec]:
    fixed = dict(specs)
    for name, given in by_input(option, specs, shapes).items():
        shape = as_shape(name, given)
        if fault := specs[name].mismatch(shape):
            raise OptionError(f"{option}: the input {name!r} {fault}.")
        fixed[name] = replace(specs[name], shape=shape)
    return fixed


def by_input(option: str, specs: Mapping[str, TensorSpec], given: Any) -> Mapping[str, Any]:
    takes = f"The model takes {', '.join(map(str, specs.values())) or 'no inputs'}."
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"{option} must be a dict by input name. {takes}")
    for name in given or ():
        if name not in specs:
            raise OptionError(f"{option} names the unknown input {name!r}. {takes}")
    return given or {}


def spec_with_rows(spec: TensorSpec, rows: int) -> TensorSpec:
    if spec.shape is None:
        return spec
    if not spec.shape or (isinstance(spec.shape[0], int) and spec.shape[0] != rows):
        raise OptionError(
            f"batch_size={rows} does not fit the input {spec}. Export the model with a free first "
            "dimension, or fix an input that has no batch with constant_inputs."
        )
    return replace(spec, shape=(rows, *spec.shape[1:]))


def shapes_with_rows(shapes: Any, rows: int | None) -> Any:
    if not rows or not isinstance(shapes, Mapping):
        return shapes
    return {name: (rows, *as_shape(name, shape)[1:]) for name, shape in shapes.items()}


def tensors_with_rows(given: Any, rows: int | None) -> Any:
    """Each tensor cut or repeated to this many rows."""
    if not rows or given is None:
        return given
    if isinstance(given, Mapping):
        return {name: tensors_with_rows(tensor, rows) for name, tensor in given.items()}
    if isinstance(given, tuple | list):
        return [tensors_with_rows(tensor, rows) for tensor in given]
    array = to_iarray(given).numpy()
    return np.resize(array, (rows, *array.shape[1:])) if array.ndim else array
