"""The choices that a user makes when compiling."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any

from ipu_bridge.errors import OptionError

PRECISIONS = ("fp32", "fp16", "auto")
DEVICES = ("auto", "ipu", "ipu_model", "simulator")


TARGET_NAMES = ("mk1", "mk2", "bow", "c600")
PARTIALS = ("float", "half")
DEFAULT_TIMEOUT = 60.0  # seconds of waiting for busy IPUs
MAX_IPUS = 64  # in one replica


@dataclass(frozen=True)
class Options:
    """`ipu_bridge.compile` describes each."""

    precision: str = "fp32"
    keep_fp32: tuple[str, ...] = ()
    tolerance: float = 0.01
    outputs: tuple[str, ...] = ()  # empty for the model's own
    target: str = "mk2"
    num_ipus: int | str = "auto"
    split_at: tuple[str, ...] = ()
    batches_per_step: int = 1
    replicas: int = 1
    pipelining: bool = True
    partials: str = "float"
    available_memory_proportion: float = 0.6
    batch_size: int | None = None

    def __post_init__(self) -> None:
        one_of("precision", self.precision, PRECISIONS)
        one_of("target", self.target, TARGET_NAMES)
        one_of("partials", self.partials, PARTIALS)
        checks: dict[str, Callable[[str, Any], Any]] = {
            "keep_fp32": names,
            "outputs": names,
            "split_at": names,
            "tolerance": partial(number, low=0, high=1),
            "available_memory_proportion": partial(number, low=0.01, high=1),
            "num_ipus": lambda option, given: (
                given if given == "auto" else count(option, given, MAX_IPUS)
            ),
            "batches_per_step": count,
            "replicas": partial(count, most=1024),
            "pipelining": flag,
            "batch_size": lambda option, given: None if given is None else count(option, given),
        }
        for option, check in checks.items():
            object.__setattr__(self, option, check(option, getattr(self, option)))
        if self.split_at and self.num_ipus not in ("auto", len(self.split_at) + 1):
            raise OptionError(
                f"split_at makes {len(self.split_at) + 1} stages, but num_ipus is {self.num_ipus}."
            )

    @property
    def micro_batches(self) -> int:
        """In one step."""
        return self.batches_per_step * self.replicas

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Options:
        """From a mapping that may hold other things too."""
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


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
