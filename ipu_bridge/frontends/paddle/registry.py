"""How a Paddle operator's rule is declared.

A rule takes an `Emitter`, the operator's operands in PIR's order and its attributes as keywords,
and returns its results: one, or a tuple. A list of tensors is a Python list. An attribute that the
rule does not name is an error, so none is ever ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class LegacyForm:
    op_type: str  # in `RULES`
    operands: tuple[str, ...]
    results: tuple[str, ...]
    renamed: Mapping[str, str | None]


LEGACY_FORMS: dict[str, LegacyForm] = {}


def rule(*op_types: str) -> Callable[[_Function], _Function]:
    """Convert these operators, named as in PIR but without a trailing underscore."""

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            if RULES.setdefault(op_type, function) is not function:
                raise ValueError(f"{op_type} already has a rule")
        return function

    return register


def legacy(
    names: str,
    operands: str = "X",
    results: str = "Out",
    to: str | None = None,
    **renamed: str | None,
) -> None:
    """Say how legacy operators map to the rule `to`, by default the one of their own name.

    `operands` has a word for each of the rule's operands. `X` is the variable in that slot, `X*`
    the list of them, and `@shape` an attribute. `Shape|ShapeTensor*|@shape` takes the first that
    is filled. `results` names slots likewise. Keywords rename attributes; None drops one that has
    no effect on the result. `-State` names a slot that has no effect on
    the result. A filled input slot that `operands` does not name is an error.
    """
    for name in names.split():
        form = LegacyForm(to or name, tuple(operands.split()), tuple(results.split()), renamed)
        if LEGACY_FORMS.setdefault(name, form) is not form:
            raise ValueError(f"{name} already has a legacy form")
