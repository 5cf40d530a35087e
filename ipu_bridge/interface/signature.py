"""The names, shapes and dtypes of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ipu_bridge.base.tensors import IArray, Strings, to_iarray
from ipu_bridge.errors import InputError, OptionError, printable

Shapes = tuple[tuple[int, ...], ...]  # one for each input


@dataclass(frozen=True)
class TensorSpec:
    """A free dimension is its name in the source, or None; an unknown rank or dtype is None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any] | None
    batch_axis: int = 0  # where an output has its rows, under batch_size

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def has_free_batch(self) -> bool:
        """Whether the first axis may have any size."""
        return self.shape is None or (bool(self.shape) and not isinstance(self.shape[0], int))

    @property
    def is_empty(self) -> bool:
        return 0 in (self.shape or ())

    @property
    def shape_text(self) -> str:
        if self.shape is None:
            return "(...)"
        sizes = ["?" if size is None else str(size) for size in self.shape]
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def with_size(self, axis: int, size: int | str | None) -> TensorSpec:
        shape = list(self.shape or ())
        shape[axis] = size
        return replace(self, shape=tuple(shape))

    def mismatch(self, shape: tuple[int, ...]) -> str | None:
        """What is wrong with a tensor of this shape, as the end of a sentence."""
        if self.shape is None:
            return None
        if len(shape) != len(self.shape):
            return f"must have rank {len(self.shape)}, shape {self.shape_text}; got shape {shape}"
        if any(isinstance(a, int) and a != b for a, b in zip(self.shape, shape, strict=True)):
            return f"must have shape {self.shape_text}; got {shape}"
        return None

    def checked(self, tensor: Any) -> IArray:
        """The tensor as an IArray, if it has this dtype."""
        try:
            is_text = self.dtype is Strings.dtype
            array = cast(IArray, Strings(tensor)) if is_text else to_iarray(tensor)
        except InputError as error:
            raise InputError(f"Cannot use the input {self}. {error}") from None
        if array.dtype != self.dtype:
            raise InputError(f"The input {self.name!r} must be {self.dtype}; got {array.dtype}.")
        return array

    def __str__(self) -> str:
        dtype = "?" if self.dtype is None else self.dtype
        return printable(f"{self.name}: {dtype} {self.shape_text}")


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, with the source's dtypes whatever the device computes in."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def input_shapes(self) -> Shapes:
        """The shapes of inputs that are all static."""
        return cast(Shapes, tuple(spec.shape for spec in self.inputs))

    @property
    def output_shapes(self) -> Shapes:
        """The shapes of outputs that are all static."""
        return cast(Shapes, tuple(spec.shape for spec in self.outputs))

    def conflict(self, shapes: Sequence[tuple[int, ...]]) -> str | None:
        """A sentence on a named dimension to which these input shapes give two sizes."""
        first: dict[str, tuple[int, str]] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            for name, size in zip(spec.shape or (), shape, strict=False):
                if isinstance(name, str) and name.isidentifier():  # "?" names nothing
                    expected, where = first.setdefault(name, (size, spec.name))
                    if size != expected:
                        return (
                            f"The dimension {name!r} is {expected} in the input {where!r}, "
                            f"but {size} in {spec.name!r}."
                        )
        return None

    def require_static_inputs(self) -> None:
        if free := [spec for spec in self.inputs if not spec.is_static]:
            wanted = " ".join(f"--shape {spec.name}=..." for spec in free)
            raise OptionError(
                f"Inputs have free dimensions: {', '.join(map(str, free))}. Add {wanted}"
            )

    def to_json(self) -> dict[str, Any]:
        def entry(spec: TensorSpec) -> dict[str, Any]:
            rare = {"batch_axis": spec.batch_axis} if spec.batch_axis else {}
            return {"name": spec.name, "shape": spec.shape, "dtype": _name(spec.dtype), **rare}

        return {"inputs": list(map(entry, self.inputs)), "outputs": list(map(entry, self.outputs))}

    @classmethod
    def of_ports(cls, inputs: Sequence[Any], outputs: Sequence[Any]) -> Signature:
        """Each port is a name, a shape and a dtype."""
        return cls(*(tuple(TensorSpec(*port) for port in side) for side in (inputs, outputs)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Signature:
        def spec(name: str, shape: Any, dtype: str | None, batch_axis: int = 0) -> TensorSpec:
            element = None if dtype is None else np.dtype(dtype)
            return TensorSpec(name, None if shape is None else tuple(shape), element, batch_axis)

        inputs, outputs = (tuple(spec(**s) for s in data[side]) for side in ("inputs", "outputs"))
        return cls(inputs, outputs)

    def __str__(self) -> str:
        inputs = (f"input  {spec}" for spec in self.inputs)
        return "\n".join([*inputs, *(f"output {spec}" for spec in self.outputs)])


def common_signature(signatures: Sequence[Signature], declared: Sequence[TensorSpec]) -> Signature:
    """What static signatures share. A size that differs is free, under its name in `declared`."""

    def common(specs: Sequence[TensorSpec], named: TensorSpec | None = None) -> TensorSpec:
        shapes = [spec.shape for spec in specs if spec.shape is not None]
        if len(shapes) < len(specs) or len(set(map(len, shapes))) > 1:
            return replace(specs[0], shape=None)
        names = (named and named.shape) or (None,) * len(shapes[0])
        columns = zip(zip(*shapes, strict=True), names, strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else name for sizes, name in columns)
        return replace(specs[0], shape=shape)

    inputs = zip(*(signature.inputs for signature in signatures), strict=True)
    outputs = zip(*(signature.outputs for signature in signatures), strict=True)
    return Signature(tuple(map(common, inputs, declared)), tuple(map(common, outputs)))


def what_it_takes(inputs: Iterable[TensorSpec]) -> str:
    """A sentence that ends an error about the inputs."""
    return f"The model takes {', '.join(map(str, inputs)) or 'no inputs'}."


def _name(element: np.dtype[Any] | None) -> str | None:
    return None if element is None else element.name
