"""The arguments of a call: bound to `forward`, compared with the first call's, cut into batches."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch

from ipu_bridge.compat.poptorch.errors import Error, Misuse
from ipu_bridge.compat.poptorch.structures import children_of, parser_of, rebuilt, tensors_in

_log = logging.getLogger("ipu_bridge")


@dataclass(frozen=True)
class Call:
    """Arguments with their defaults filled in. All that can be positional are."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    names: tuple[str, ...]  # of `args`

    @classmethod
    def bound(cls, signature: inspect.Signature, args: Any, kwargs: Mapping[str, Any]) -> Call:
        try:
            given = signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise Misuse(f"The arguments do not fit forward{signature}: {error}.") from None
        given.apply_defaults()
        names: list[str] = []
        for name, parameter in signature.parameters.items():
            if name not in given.arguments:
                raise Error(f"Mandatory parameter {name} missing from the call of forward.")
            if parameter.kind == parameter.VAR_POSITIONAL:
                names += [f"*{name}[{index}]" for index in range(len(given.arguments[name]))]
            else:
                names.append(name)
        return cls(given.args, given.kwargs, tuple(names[: len(given.args)]))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Call:
        args, kwargs = rebuilt((self.args, self.kwargs), tensors)
        return replace(self, args=args, kwargs=kwargs)

    def without_data(self) -> Call:
        """What later calls are compared with. It keeps no memory, and sees no later writes."""
        return self.with_tensors(
            torch.empty((), dtype=x.dtype).expand(x.shape) for x in self.tensors
        )

    def first_micro_batch(self, count: int) -> Call:
        """A copy of the first of the `count` micro-batches that the tensors hold."""
        tensors = self.tensors
        for tensor in tensors:
            rows = len(tensor) if tensor.ndim else 1
            if rows % count:
                raise Misuse(
                    f"Invalid batch dimension: an input of shape {tuple(tensor.shape)} has {rows} "
                    f"rows, which is no multiple of {count}, the product of deviceIterations, "
                    "replicationFactor and gradientAccumulation."
                )
        if any(tensor.requires_grad for tensor in tensors):
            _log.warning("An input has requires_grad=True, but no gradient flows to an input.")
        parts = (x[: len(x) // count] if x.ndim else x for x in tensors)
        return self.with_tensors(x.detach().contiguous().clone() for x in parts)

    def tensors_of(self, other: Call) -> list[torch.Tensor]:
        """The other call's tensors in this one's order. Only their values may differ."""
        if len(other.args) != len(self.args):
            expected = f"{len(self.args)} arguments"
            _mismatch("Number of positional arguments mismatch", expected, len(other.args))
        _require_same_keys("named arguments", self.kwargs, other.kwargs)
        pairs = [
            *zip(self.names, self.args, other.args, strict=True),
            *((name, value, other.kwargs[name]) for name, value in self.kwargs.items()),
        ]
        return [tensor for pair in pairs for tensor in _matched(*pair)]


def _matched(name: str, first: Any, given: Any) -> Iterator[torch.Tensor]:
    if parser_of(first) and parser_of(first) is parser_of(given):
        yield from _matched(name, tensors_in(first), tensors_in(given))
    elif isinstance(first, torch.Tensor) and isinstance(given, torch.Tensor):
        if first.dtype != given.dtype:
            _mismatch(f"Data type mismatch for {name}", first.dtype, given.dtype)
        if first.shape != given.shape:
            _mismatch(f"Shape mismatch for {name}", first.shape, given.shape)
        yield given
    elif type(first) is not type(given):
        _mismatch(f"Type mismatch for {name}", type(first), type(given))
    elif (children := children_of(first)) is not None:
        others = children_of(given) or {}
        if isinstance(first, list | tuple) and len(first) != len(given):
            _mismatch(f"Length mismatch for {name}", f"{len(first)} elements", len(given))
        _require_same_keys(name, children, others)
        for key, child in children.items():
            yield from _matched(f"{name}[{key}]", child, others[key])
    elif first is not given and not np.array_equal(first, given):
        _mismatch(f"Value mismatch for {name}", first, given)


def _require_same_keys(name: str, first: Mapping[Any, Any], given: Mapping[Any, Any]) -> None:
    faults = [
        f"{fault} arguments: {', '.join(sorted(map(str, keys)))}"
        for fault, keys in (("Unexpected", {*given} - {*first}), ("Missing", {*first} - {*given}))
        if keys
    ]
    if faults:
        _refuse(f"Keys mismatch for {name}: {'. '.join(faults)}")


def _mismatch(what: str, expected: Any, got: Any) -> NoReturn:
    _refuse(f"{what}: expected {expected} but got {got}")


def _refuse(fault: str) -> NoReturn:
    raise Error(
        f"{fault}. The first call fixes everything but the values in the tensors. To compile for "
        "other arguments, call destroy() or wrap the model again."
    )
