"""Set options from a file of calls, or from JSON.

PopTorch runs such a file as Python. Here it is only parsed, and can name nothing but the options'
own methods, literals, enumerations, strategies, tensor locations and torch's float types.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from enum import EnumMeta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ipu_bridge.base.files import StrPath
from ipu_bridge.compat.poptorch import enums, strategies
from ipu_bridge.compat.poptorch.errors import ConfigFileError, Error
from ipu_bridge.compat.poptorch.option_groups import TensorLocationSettings
from ipu_bridge.compat.poptorch.option_values import Freezable

_ENUMS = {
    name: kind
    for name, kind in vars(enums).items()
    if isinstance(kind, EnumMeta) and kind.__module__ == enums.__name__
}
_CLASSES = (
    TensorLocationSettings,
    strategies.ParallelPhasedExecution,
    strategies.Phase,
    strategies.PipelinedExecution,
    strategies.SerialPhasedExecution,
    strategies.ShardedExecution,
    strategies.Stage,
)
_POPTORCH = SimpleNamespace(**_ENUMS, **{kind.__name__: kind for kind in _CLASSES})
_TORCH = SimpleNamespace(
    half=torch.half, float16=torch.half, float=torch.float, float32=torch.float
)
_REFUSED = (Error, AttributeError, TypeError, ValueError, RecursionError)


def apply_file(options: Freezable, path: StrPath) -> None:
    options.checkIsFrozen()
    try:
        lines = [line.strip() for line in Path(path).read_text("utf-8").splitlines()]
    except (OSError, UnicodeError) as error:
        raise ConfigFileError(f"Cannot read options from {path}: {error}") from None
    names = {"options": options, "poptorch": _POPTORCH, "torch": _TORCH}
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        statement = f"options.{line}"
        try:
            for parsed in ast.parse(statement).body:
                _apply(parsed, names)
        except (SyntaxError, *_REFUSED) as error:
            kind = "SyntaxError" if isinstance(error, SyntaxError) else "Error"
            cause = error.msg if isinstance(error, SyntaxError) else error
            raise ConfigFileError(
                f"{kind} at line {number} of {Path(path).name}: {cause}\n> {statement}"
            ) from None


def apply_json(options: Freezable, text: str) -> None:
    """Keys are methods, by dotted name. A value is the argument, or a list of the arguments."""
    options.checkIsFrozen()
    try:
        for path, given in dict(json.loads(text)).items():
            method: Any = options
            for name in path.split("."):
                method = _attribute(method, name)
            method(*map(_enum_or_same, given if isinstance(given, list) else [given]))
    except _REFUSED as error:
        raise ConfigFileError(f"Cannot apply the options {text!r}: {error}") from None


def _enum_or_same(value: Any) -> Any:
    kind, _, member = str(value).partition(".")
    return _attribute(_ENUMS[kind], member) if kind in _ENUMS and member else value


def _apply(statement: ast.stmt, names: Mapping[str, Any]) -> None:
    match statement:
        case ast.Expr(ast.Call() as call):
            _value(call, names)
        case ast.Assign([ast.Attribute(owner, name)], value):
            _attribute(_value(owner, names), "set")(**{name: _value(value, names)})
        case _:
            raise Error("a line must be a call, such as deviceIterations(4)")


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Attribute(owner, name):
            return _attribute(_value(owner, names), name)
        case ast.Call(function, arguments, keywords):
            by_name = {str(keyword.arg): _value(keyword.value, names) for keyword in keywords}
            return _value(function, names)(*(_value(a, names) for a in arguments), **by_name)
        case ast.List(items):
            return [_value(item, names) for item in items]
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise Error(f"{ast.unparse(node)} is neither a literal nor one of the options") from None


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, EnumMeta):
        is_allowed = name in owner.__members__
    elif isinstance(owner, SimpleNamespace):
        is_allowed = name in vars(owner)
    else:
        is_public = name == "_Popart" or not name.startswith("_")
        is_allowed = (
            isinstance(owner, (Freezable, *_CLASSES)) and is_public and hasattr(owner, name)
        )
    if not is_allowed:
        raise Error(f"{name} is not a name that options may use")
    return getattr(owner, name)
