"""The functions with which a forward gives hints to PopTorch. None of them changes a value."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils import _pytree

from ipu_bridge.compat.poptorch.enums import (
    MatMulSerializationMode,
    MultiConvPlanType,
    OverlapMode,
)
from ipu_bridge.compat.poptorch.errors import BadValue, Error, Misuse
from ipu_bridge.compat.poptorch.logs import log_once
from ipu_bridge.compat.poptorch.tracing import Printed, current_trace, isRunningOnIpu

_FLOAT_FORMATS = {"auto": "g", "none": "g", "fixed": "f", "scientific": "e"}


def require_tensor(function: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise Error(f"{function} must take a torch.tensor as {name!r}; got a {kind}.")


def nop(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself."""
    require_tensor("nop", "tensor", tensor)
    return tensor


def recomputationCheckpoint(*tensors: Any) -> Any:
    """The tensors themselves. Training then recomputes activations; PopART chooses which."""
    is_packed = len(tensors) == 1 and isinstance(tensors[0], (list, tuple))
    each = tensors[0] if is_packed else tensors
    if not all(isinstance(tensor, torch.Tensor) for tensor in each):
        raise BadValue("All inputs must be tensors, or one list of tensors.")
    if trace := current_trace():
        trace.checkpoints.extend(each)
    return tensors[0] if len(tensors) == 1 else tensors


def serializedMatMul(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> torch.Tensor:
    """The matrix product. The planner decides whether it runs in parts."""
    _require_type("mode", mode, MatMulSerializationMode)
    _require_type("factor", factor, int)
    _require_type("keep_precision", keep_precision, bool)
    _log_hint("serializedMatMul", "The planner splits a product that is too large.")
    return torch.matmul(lhs, rhs)


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """The tensor itself. The share of memory is set for a whole model, in its options."""
    require_tensor("set_available_memory", "tensor", tensor)
    _log_hint("set_available_memory", "Options.setAvailableMemoryProportion is passed on.")
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """The tensors themselves. Transfers do not overlap with computation."""
    return _without_overlap("set_overlap_for_input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """The tensors themselves. Transfers do not overlap with computation."""
    return _without_overlap("set_overlap_for_output", output_tensors, mode)


def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """The tensor itself. After each call, the host prints its value in every micro-batch."""
    require_tensor("ipu_print_tensor", "tensor", tensor)
    if float_format not in _FLOAT_FORMATS:
        raise Error(f"float_format must be one of {list(_FLOAT_FORMATS)}; got {float_format!r}.")
    as_text = functools.partial(
        np.array2string,
        max_line_width=max_line_width or sys.maxsize,
        threshold=summarise_threshold or sys.maxsize,
        edgeitems=edge_items,
        separator=separator,
        formatter={"float_kind": functools.partial(_number, digits=digits, style=float_format)},
    )
    brackets = str.maketrans({"[": open_bracket, "]": close_bracket})

    def text_of(value: Any) -> str:
        rows = as_text(value).replace(f"]{separator.rstrip()}\n", "]\n")
        if value.ndim > 1:
            rows = f"[\n {rows[1:-1]}\n]"
        return f"{title}: {rows.translate(brackets)}"

    if trace := current_trace():
        trace.printed.append(Printed(tensor.detach().clone(), text_of, print_gradient))
    return tensor


def _number(value: float, digits: int, style: str) -> str:
    """`digits` counts those before the point too. Zero asks for as many as the value needs."""
    if not digits:
        return str(value)
    decimals = digits if _FLOAT_FORMATS[style] == "g" else digits - 1
    return f"{value:.{decimals}{_FLOAT_FORMATS[style]}}"


class NameScope:
    """A context that would prefix its operators' names. Here they keep torch's names."""

    def __init__(self, name: str) -> None:
        _require_type("name", name, str)
        self.name = name

    def __enter__(self) -> None:
        _log_hint("NameScope", "Layers keep the names that torch gives them.")

    def __exit__(self, *exception: object) -> None:
        """Nothing was changed."""


class MultiConv:
    """A context for convolutions that could run side by side. Here they run in turn.

    Its settings are checked, and have no effect.
    """

    def availableMemoryProportions(self, value: float | Sequence[float] | None) -> Self:
        if value is not None:
            for share in _each(value):
                _require_type("available memory proportion", share, float)
        return self

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        if not set(_each(value)) <= {torch.float32, torch.float16}:
            raise BadValue(f"Invalid partials types: {value!r}. Use torch.float or torch.half.")
        return self

    def enableConvDithering(self, value: bool | Sequence[bool] | None) -> Self:
        if value is not None and not all(isinstance(each, bool) for each in _each(value)):
            raise BadValue(f"enableConvDithering takes a bool or a list of them; got {value!r}.")
        return self

    def planType(self, value: MultiConvPlanType | None) -> Self:
        if value is not None:
            _require_type("plan type", value, MultiConvPlanType)
        return self

    def perConvReservedTiles(self, value: int) -> Self:
        _require_type("number of tiles", value, int)
        return self

    def cycleBackOff(self, value: float) -> Self:
        _require_type("cycle back-off", value, float)
        return self

    def __enter__(self) -> None:
        if trace := current_trace():
            if trace.is_in_multi_conv:
                raise Error("Nested poptorch.MultiConv is not supported. Use one for them all.")
            trace.is_in_multi_conv = True
            _log_hint("MultiConv", "Its convolutions run in turn.")

    def __exit__(self, *exception: object) -> None:
        if trace := current_trace():
            trace.is_in_multi_conv = False


def _without_overlap(function: str, tensors: Any, mode: OverlapMode) -> Any:
    for tensor in _pytree.tree_leaves(tensors):
        require_tensor(function, "tensors", tensor)
    _require_type("mode", mode, OverlapMode)
    if mode != OverlapMode.NoOverlap:
        _log_hint(function, "Transfers and computation take turns.")
    return tensors


def _log_hint(name: str, instead: str) -> None:
    if isRunningOnIpu():
        log_once(f"poptorch.{name} changes no result, and is not passed on. {instead}")


def _require_type(name: str, value: object, wanted: type) -> None:
    if not isinstance(value, wanted):
        raise Misuse(f"Invalid {name}: {value!r} is not a {wanted.__name__}.")


def _each(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]
