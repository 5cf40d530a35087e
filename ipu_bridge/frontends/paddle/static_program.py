"""Recognise a `paddle.static.Program` among a user's arguments, without importing Paddle."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ipu_bridge.errors import OptionError


class StaticProgram(NamedTuple):
    program: Any
    scope: Any
    results: Sequence[Any] = ()  # the program's own variables, which need not have names


def as_static_program(given: Any) -> StaticProgram | None:
    """From a program, or a pair of it and its scope. None for anything else."""
    if isinstance(given, StaticProgram):
        return given
    paddle = sys.modules.get("paddle")
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    program, scope = given if is_pair else (given, None)
    if paddle is None or not isinstance(program, paddle.pir.Program | paddle.base.Program):
        return None
    if scope is not None and not isinstance(scope, type(paddle.static.global_scope())):
        raise OptionError(f"A static program goes with its scope; got {type(scope).__name__}.")
    return StaticProgram(program, paddle.static.global_scope() if scope is None else scope)


def with_results(given: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move a program's variables from the option `outputs`, which holds names, to the source."""
    static, outputs = as_static_program(given), options.get("outputs")
    if static is None or outputs is None:
        return given, dict(options)
    results = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if all(isinstance(result, str) for result in results):
        return given, dict(options)
    others = {name: value for name, value in options.items() if name != "outputs"}
    return static._replace(results=results), others
