"""`ipu_bridge.operator`: a user's own lowering rule, and what it may call.

A user's rule writes standard ONNX, which our rules then lower. So the dialect stays private, and
the rule gets constant folding, half precision and gradients without asking.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import onnx_ir as ir
from onnx import defs

from ipu_bridge.base.checks import count
from ipu_bridge.base.dtypes import F32, Array, Dims, DType
from ipu_bridge.base.user_rules import USER_RULES, user_traceback
from ipu_bridge.dialect.values import constant, dims, dtype, onnx_code
from ipu_bridge.errors import InternalError, OptionError, Refusal
from ipu_bridge.lowering import schemas
from ipu_bridge.lowering.registry import Context, Item

OPSET = 20  # of the operators that `g.op` takes

_Function = TypeVar("_Function", bound=Callable[..., Any])


def operator(op_type: str, *, domain: str = "", since: int = 1) -> Callable[[_Function], _Function]:
    """Declare how an operator is computed, for every model that is compiled afterwards.

    The function takes a `RuleBuilder`, the node's inputs in order and its attributes as keywords,
    and returns a tensor or a tuple of them. It replaces any other definition of the operator.

    Args:
        op_type: the operator's name in the model.
        domain: its ONNX domain, or "paddle" for an operator in a Paddle program.
        since: the first version of that domain that the rule is for.
    """
    if not (isinstance(op_type, str) and op_type and isinstance(domain, str)):
        raise OptionError('operator takes names, as in @operator("Squareplus", domain="example").')
    first = count("since", since)

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise OptionError(f"The rule for {op_type} must be a function; got {function!r}.")
        key = ("" if domain == "ai.onnx" else domain, op_type)
        USER_RULES.setdefault(key, {})[first] = function
        return function

    return register


class Tensor:
    """A value of the graph. Its shape and dtype are known when compiling."""

    __array_ufunc__ = None  # so that NumPy's functions refuse it

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def shape(self) -> Dims:
        return dims(self._value)

    @property
    def dtype(self) -> DType:
        return dtype(self._value)

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError('a rule cannot compare tensors; use g.op("Equal", ...) or g.array')

    def __bool__(self) -> NoReturn:
        raise TypeError('a rule cannot branch on a tensor; use g.op("Where", ...) or "is None"')

    def __repr__(self) -> str:
        return f"<tensor {self.dtype} {self.shape}>"


class _Declined(Refusal):
    """The node is at fault, and not the rule."""


class RuleBuilder:
    """The `g` that a user's rule builds its result with."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def op(self, op_type: str, /, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        """An operator of ONNX's opset 20: its result, or a tuple of `outputs` results.

        A number or list takes the dtype of the tensor that it must match. None omits an operand.
        """
        definition = schemas.schema("", op_type, OPSET)
        if definition is None:
            raise ValueError(f"opset {OPSET} of ONNX has no operator {op_type!r}")
        inputs = [
            None if given is None else self.const(given, _dtype_at(definition, operands, i))._value
            for i, given in enumerate(operands)
        ]
        attrs = [_attribute(definition, *item) for item in attributes.items()]
        try:
            items = self._context.standard(op_type, OPSET, inputs, attrs, outputs)
        except Refusal as refusal:
            raise ValueError(f"{op_type}: {refusal.cause}. {refusal.way_out}".strip()) from None
        results = tuple(map(_wrapped, items))
        return results[0] if outputs == 1 else results

    def add(self, a: Any, b: Any) -> Tensor:
        return self.op("Add", a, b)

    def sub(self, a: Any, b: Any) -> Tensor:
        return self.op("Sub", a, b)

    def mul(self, a: Any, b: Any) -> Tensor:
        return self.op("Mul", a, b)

    def div(self, a: Any, b: Any) -> Tensor:
        return self.op("Div", a, b)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return self.op("Cast", x, to=onnx_code(np.dtype(dtype)))

    def const(self, data: Any, dtype: Any = None) -> Tensor:
        """A constant. Without `dtype`, Python's floats are float32 and its integers int64."""
        if isinstance(data, Tensor):
            return data if dtype is None else self.cast(data, dtype)
        given = np.asarray(data)
        if given.dtype.kind in "OSUc":
            raise TypeError(f"expected a tensor or numbers; got {data!r:.80}")
        if dtype is None and given.dtype.kind == "f" and not _has_dtype(data):
            dtype = F32
        array = np.array(given, dtype)
        if array.dtype.kind in "biu" and not np.array_equal(array, given):
            raise TypeError(f"{array.dtype} cannot hold {data!r:.80}; use g.cast on the tensor")
        return Tensor(self._context.const(array))

    def array(self, x: Tensor) -> Array:
        """The contents of a tensor that is known when compiling. Any other refuses the node."""
        data = constant(x._value)
        if data is None:
            self.refuse(
                f"its rule needs the contents of a {x!r} that is not known when compiling",
                "Give an input's value with constant_inputs=, or name a weight in frozen=.",
            )
        return data.copy()

    def refuse(self, cause: str, way_out: str = "") -> NoReturn:
        """Say that the rule does not cover this node."""
        raise _Declined(cause, way_out)


def apply_user_rule(
    function: Callable[..., Any], g: Context, inputs: Sequence[Item], attrs: Mapping[str, Any]
) -> list[Item]:
    """Every fault is a plain refusal, which names the node and is never sent to the host."""
    label = f"your rule {getattr(function, '__name__', function)}"
    arguments = (RuleBuilder(g), *map(_wrapped, inputs))
    try:
        inspect.signature(function).bind(*arguments, **attrs)
    except TypeError as error:
        raise Refusal(
            f"{label} does not take its {len(inputs)} input(s) and attributes {sorted(attrs)}",
            f"Python says: {error}.",
        ) from error
    try:
        found = function(*arguments, **attrs)
    except (_Declined, InternalError, MemoryError):
        raise
    except Exception as error:
        raise Refusal(f"{label} failed", user_traceback(error)) from error
    results = list(found) if isinstance(found, tuple) else [found]
    way_out = "Return a tensor of the declared type for each output."
    if not all(isinstance(result, Tensor) for result in results):
        raise Refusal(f"{label} returned {found!r:.80}", way_out)
    outputs = g.node.outputs
    if any(map(g.wants, range(len(results), len(outputs)))):
        raise Refusal(f"{label} returned {len(results)} of {len(outputs)} results", way_out)
    for output, result in zip(outputs, results, strict=False):
        declared = F32 if output.dtype == ir.DataType.BFLOAT16 else None
        if declared is None and output.dtype:
            declared = output.dtype.numpy()
        if declared is not None and declared != result.dtype:
            raise Refusal(f"{label} returned {result.dtype} in place of {declared}", way_out)
    return [result._value for result in results]


def _wrapped(item: Item) -> Any:
    if isinstance(item, list):
        return [Tensor(value) for value in item]
    return None if item is None else Tensor(item)


def _has_dtype(operand: Any) -> bool:
    return isinstance(operand, Tensor | np.ndarray | np.generic)


def _dtype_at(definition: defs.OpSchema, operands: Sequence[Any], index: int) -> DType | None:
    """The dtype for plain numbers in this place: that of an operand of the same type variable."""
    if _has_dtype(operands[index]) or not definition.inputs:
        return None

    def type_at(place: int) -> str:
        return definition.inputs[min(place, len(definition.inputs) - 1)].type_str

    for place, peer in enumerate(operands):
        if _has_dtype(peer) and type_at(place) == type_at(index):
            return peer.dtype
    return np.dtype(np.int64) if type_at(index) == "tensor(int64)" else None


def _attribute(definition: defs.OpSchema, name: str, given: Any) -> ir.Attr:
    if name not in definition.attributes:
        known = sorted(definition.attributes)
        raise TypeError(f"{definition.name} has no attribute {name!r} in opset {OPSET}: {known}")
    kind = ir.AttributeType[definition.attributes[name].type.name]  # type: ignore[attr-defined]
    if kind == ir.AttributeType.TENSOR:
        given = ir.tensor(given)
    return ir.convenience.convert_attribute(name, given, kind)
