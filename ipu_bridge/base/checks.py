"""Checks of the values that a user gives as arguments. Each returns the value in its usual form."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from ipu_bridge.errors import OptionError


def flag(option: str, given: Any) -> bool:
    if not isinstance(given, bool):
        raise OptionError(f"{option} must be True or False; got {given!r}.")
    return given


def count(option: str, given: Any, most: int = 2**20) -> int:
    return whole(option, given, 1, most)


def whole(option: str, given: Any, low: int, high: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or not low <= int(given) <= high:
        raise OptionError(
            f"{option} must be a whole number from {low:,} to {high:,}; got {given!r}."
        )
    return int(given)


def one_of(option: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")
    return value


def number(option: str, given: Any, low: float, high: float = math.inf) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not low <= float(given) <= high:
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise OptionError(f"{option} must be a number {bounds}; got {given!r}.")
    return float(given)


def names(option: str, given: Any) -> tuple[str, ...]:
    """One name, several, or None for none."""
    if given is None:
        return ()
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(item, str) for item in items):
        raise OptionError(f"{option} must be a name or a list of names; got {given!r}.")
    return items


def as_shape(name: str, given: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        shape = (-1,)
    if not all(0 <= size < 2**31 for size in shape):
        raise OptionError(f"The shape of {name!r} must be a tuple of sizes; got {given!r}.")
    return shape


def table(option: str, given: Any, example: str) -> Mapping[Any, Any]:
    """A dict, or None for an empty one."""
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"{option} must be a dict, such as {example}; got {given!r}.")
    return given or {}
