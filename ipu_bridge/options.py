"""The choices that a user makes when compiling."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ipu_bridge.errors import OptionError

PRECISIONS = ("fp32", "fp16", "auto")
DEVICES = ("auto", "ipu", "ipu_model", "simulator")


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    keep_fp32: tuple[str, ...] = ()
    tolerance: float = 0.01
    outputs: tuple[str, ...] = ()  # empty for the model's own

    def __post_init__(self) -> None:
        one_of("precision", self.precision, PRECISIONS)
        object.__setattr__(self, "tolerance", number("tolerance", self.tolerance, 0, 1))
        for name in ("keep_fp32", "outputs"):
            object.__setattr__(self, name, names(name, getattr(self, name)))


def one_of(option: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}; got {value!r}.")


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
