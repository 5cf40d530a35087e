"""Compare a node's operands and attributes with the signature of the rule that was given them."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir


def argument_fault(
    rule: Callable[..., Any], operands: Sequence[Any], attributes: Mapping[str, Any]
) -> str | None:
    """How the arguments differ from what the rule declares after its first parameter, if at all.

    A decorator may add attributes of its own to a rule, so both signatures are consulted.
    """
    for function in dict.fromkeys([rule, inspect.unwrap(rule)]):
        signature = inspect.signature(function, follow_wrapped=False)
        hints = typing.get_type_hints(inspect.unwrap(rule))
        known = {name: value for name, value in attributes.items() if name in signature.parameters}
        try:
            arguments = signature.bind(None, *operands, **known).arguments
        except TypeError as error:
            return f"its {len(operands)} operand(s) and attributes do not fit ({error})"
        for name, given in list(arguments.items())[1:]:
            parameter = signature.parameters[name]
            # An attribute without a declared type is taken to have the type of its default.
            has_default = parameter.default not in (None, parameter.empty)
            hint = hints.get(name, type(parameter.default) if has_default else Any)
            for item in given if parameter.kind == parameter.VAR_POSITIONAL else [given]:
                if not _has_type(item, hint):
                    return f"its {name} cannot be {_described(item)}"
    return None


def _has_type(given: Any, hint: Any) -> bool:
    origin, parameters = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_has_type(given, option) for option in parameters)
    if origin in (Sequence, list):
        return isinstance(given, list | tuple) and all(_has_type(i, parameters[0]) for i in given)
    if hint is float:
        return isinstance(given, int | float)
    if hint is bool:  # files hold flags as integers too
        return isinstance(given, int)
    is_plain_class = origin is None and hint is not Any and isinstance(hint, type)
    return isinstance(given, hint) if is_plain_class else True


def _described(given: Any) -> str:
    if given is None:
        return "omitted"
    if isinstance(given, ir.Value):
        return "a tensor"
    if isinstance(given, list) and any(isinstance(item, ir.Value) for item in given):
        return "this list of tensors"
    return "a graph" if isinstance(given, ir.Graph) else repr(given)[:80]
