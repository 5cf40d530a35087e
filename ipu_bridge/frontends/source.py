"""What the compiler and the trainer need of a model, wherever it came from."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from ipu_bridge.base.dtypes import HOST_DTYPES, Array, Dims, DType
from ipu_bridge.errors import CompileError, OptionError, Problem
from ipu_bridge.frontends.parameters import Parameter, parameters_of
from ipu_bridge.interface.convention import Convention
from ipu_bridge.interface.signature import TensorSpec


class Carried(NamedTuple):
    """An input that the source itself feeds from an output of the call before."""

    output: str
    initial: Array


class Counter(NamedTuple):
    """A buffer that only counts the calls in training, so the device need not hold it."""

    initial: Array
    increment: int


class Source(abc.ABC):
    """A file, a live model or a trainer's weights, which gives a graph for any shapes it allows.

    A live model's graph is captured for one set of shapes at a time. Its inputs are declared free
    along every axis, and `example_shapes` fixes those that nothing else does.
    """

    inputs: tuple[TensorSpec, ...]
    example_shapes: Mapping[str, Dims] | None = None  # only a live model has them
    examples: Mapping[str, Array] = {}  # the real values that a live model was given
    default_rows: Mapping[str, int] = {}  # of inputs whose format implies a batch
    state: Mapping[str, Carried] = {}
    counters: Mapping[str, Counter] = {}
    convention = Convention()  # its results are given by their positions among the outputs
    has_weights = True  # without all of them it can be planned, but not run
    allows_other_sizes = False  # whether the user may override a size that an input declares

    @abc.abstractmethod
    def graph(self, shapes: Mapping[str, Dims], training: bool = False) -> ir.Model:
        """The model at the source's own opset. It may be shared, so it must not be changed."""

    def output_shapes(self, shapes: Mapping[str, Dims]) -> list[Dims] | None:
        """The shapes of all outputs, if there is a quicker way to them than making the graph."""
        return None

    def with_examples(self, example_inputs: Any, input_shapes: Any) -> Self:
        """The same model, for other examples. Only a live model depends on them."""
        return self

    @functools.cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """Every float tensor that the model stores, under the source's names."""
        return parameters_of(self.graph(self.example_shapes or {}, training=True).graph)

    def names_of(self, tensors: Iterable[Any]) -> list[str]:
        """The names of the parameters that a torch optimizer holds."""
        raise OptionError(
            "A torch optimizer trains only the torch module whose parameters it holds. Give that "
            "module, or use ipu_bridge's own SGD, Adam, AdamW, RMSprop or LAMB."
        )

    @abc.abstractmethod
    def write_back(self, weights: Mapping[str, Array], target: Any) -> None:
        """Copy trained weights into a live model: `target`, or by default the source itself."""


class Provider(abc.ABC):
    """An object of a layer above, such as a trainer, that can be compiled."""

    @abc.abstractmethod
    def _as_source(self, example_inputs: Any, input_shapes: Any) -> Source: ...


def declared_spec(value: ir.Value) -> TensorSpec:
    def size(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None  # some exporters write -1 for a free dimension
        return dim.value

    shape = None if value.shape is None else tuple(map(size, value.shape))
    return TensorSpec(value.name or "", shape, value.dtype.numpy() if value.dtype else None)


def host_dtype(value: ir.Value, role: str) -> DType:
    """The dtype of an input or output, which must be one that can go to and from the device."""
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.UNDEFINED:
        cause = "it is not declared as a tensor, and only tensors go to and from the IPU"
    elif value.type.dtype.numpy() not in HOST_DTYPES:
        cause = f"its type is {value.type.dtype.name.lower()}, which the IPU does not have"
    else:
        return value.type.dtype.numpy()
    way_out = "Export the model with boolean, integer or float tensors there."
    raise CompileError([Problem(value.name or "", role, cause, way_out)])
