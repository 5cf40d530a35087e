"""The choices that a user makes when compiling.

Each is declared once, as a field of `Options`. The keywords of `compile` and `Trainer`, their
docstrings and the command's flags are all made from that declaration.
"""

from __future__ import annotations

import argparse
import inspect
import json
import math
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ipu_bridge.base.checks import count, flag, names, number, one_of, table, whole
from ipu_bridge.base.popart_options import engine_options, popart_options
from ipu_bridge.errors import OptionError

PRECISIONS = ("fp32", "fp16", "auto")
DEVICES = ("auto", "ipu", "ipu_model", "offline", "simulator")
TARGET_NAMES = ("mk1", "mk2", "bow", "c600")
WEIGHT_BITS = {"int8": 8, "int4": 4}
PARTIALS = ("float", "half")
GOALS = ("throughput", "latency")
DEFAULT_TIMEOUT = 60.0  # seconds of waiting for busy IPUs
MAX_IPUS = 64  # in one replica
MAX_REPLICAS = 1024
MAX_BUCKETS = 64  # combinations of sizes, over all dimensions

_Check = Callable[[str, Any], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Declaration(NamedTuple):
    check: _Check
    text: str
    flag: Mapping[str, Any]  # the arguments of argparse's `add_argument`


def _option(default: Any, check: _Check, text: str, **flag: Any) -> Any:
    return field(default=default, metadata={Declaration: Declaration(check, text, flag)})


def _choice(default: str, choices: tuple[str, ...], text: str) -> Any:
    return _option(default, partial(one_of, choices=choices), text, choices=choices)


def _names(metavar: str, text: str) -> Any:
    return _option((), names, text, action="append", metavar=metavar)


def _table(
    check: _Check,
    metavar: str,
    parse: Callable[[str], Any],
    text: str,
    split: Callable[[str, str], tuple[str, str, str]] = str.rpartition,
) -> Any:
    """A dict. Its flag is repeated, with one KEY=VALUE each time."""

    def pair(word: str) -> tuple[str, Any]:
        key, _, value = split(word, "=")
        try:
            if key and value:
                return key, parse(value)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {metavar}; got {word!r}")

    flag = {"action": "append", "metavar": metavar, "type": pair}
    return field(default_factory=dict, metadata={Declaration: Declaration(check, text, flag)})


def _ipu_count(option: str, given: Any) -> int | str:
    return given if given == "auto" else count(option, given, MAX_IPUS)


def _optional_count(option: str, given: Any) -> int | None:
    return None if given is None else count(option, given)


def _goal(option: str, given: Any) -> str | None:
    return None if given is None else one_of(option, given, GOALS)


def _number_or_word(word: str) -> int | str:
    return int(word) if word.removeprefix("-").isdecimal() else word


def _proportions(option: str, given: Any) -> float | str | tuple[float, ...]:
    if isinstance(given, str):
        if given != "auto":
            raise OptionError(
                f'{option} must be a number, a list of them or "auto"; got {given!r}.'
            )
        return given
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if not isinstance(given, list | tuple):
        return number(option, given, low=0.01, high=1)
    count(f"The length of {option}", len(given), MAX_IPUS)
    return tuple(number(option, share, low=0.01, high=1) for share in given)


def _shares_or_word(word: str) -> float | str | list[float]:
    try:
        return [float(share) for share in word.split(",")] if "," in word else float(word)
    except ValueError:
        return word


def _json_or_word(word: str) -> Any:
    try:
        return json.loads(word.lower() if word in ("True", "False") else word)
    except ValueError:
        return word


def _buckets(option: str, given: Any) -> dict[str | int, tuple[int, ...]]:
    found: dict[str | int, tuple[int, ...]] = {}
    for key, sizes in table(option, given, '{"width": [160, 320]}').items():
        dimension = _number_or_word(key) if isinstance(key, str) else whole(option, key, -64, 63)
        listed = list(sizes) if isinstance(sizes, Iterable) else [sizes]
        if not listed:
            raise OptionError(f"{option}: the dimension {key!r} has no sizes.")
        checked = (count(f"Each size in {option}", size, 2**31 - 1) for size in listed)
        found[dimension] = tuple(sorted(set(checked)))
    if (shapes := math.prod(map(len, found.values()))) > MAX_BUCKETS:
        raise OptionError(f"{option} makes {shapes:,} shapes; the limit is {MAX_BUCKETS}.")
    return found


def _pad_values(option: str, given: Any) -> dict[str, float]:
    found = {}
    for name, value in table(option, given, '{"input_ids": 1}').items():
        found[name] = value.item() if isinstance(value, np.generic) else value
        if not isinstance(found[name], int | float):
            raise OptionError(f"{option}: the value for {name!r} must be a number; got {value!r}.")
    return found


def _state(option: str, given: Any) -> dict[str, str | int]:
    return {
        name: output if isinstance(output, str) else whole(f"{option}: an output", output, 0, 2**20)
        for name, output in table(option, given, '{"h": "h_next"}').items()
    }


@dataclass(frozen=True)
class Options:
    """How to compile. Values are checked, and put in their usual form, when it is made."""

    precision: str = _choice(
        "fp32",
        PRECISIONS,
        '"auto" is "fp16", but for the layers that must stay in float32 for the example inputs to '
        "come out within the tolerance",
    )
    keep_fp32: tuple[str, ...] = _names(
        "NAME", "nodes and operator types that are computed in float32, and not in half precision"
    )
    tolerance: float = _option(
        0.01,
        partial(number, low=0, high=1),
        "the largest error of an output or layer, as a share of its largest value",
        type=float,
    )
    outputs: tuple[str, ...] = _names(
        "TENSOR", "tensors at which to end the model, in place of its own outputs"
    )
    target: str = _choice("mk2", TARGET_NAMES, "the IPU to plan for")
    num_ipus: int | str = _option(
        "auto",
        _ipu_count,
        'the IPUs of one replica; "auto" is the fewest estimated to fit',
        type=_number_or_word,
        metavar="N|auto",
    )
    split_at: tuple[str, ...] = _names(
        "LAYER", "the layers that begin the second and later IPUs, in place of the planner's"
    )
    batches_per_step: int = _option(
        1, count, "micro-batches that one call runs in turn, joined along axis 0", type=int
    )
    replicas: int = _option(
        1,
        partial(count, most=MAX_REPLICAS),
        "copies of the model that each take their share of a call",
        type=int,
    )
    pipelining: bool = _option(
        True,
        flag,
        "whether IPUs overlap micro-batches, when a step has one for each",
        action=argparse.BooleanOptionalAction,
    )
    partials: str = _choice("float", PARTIALS, "the running sums of half-precision products")
    available_memory_proportion: float | str | tuple[float, ...] = _option(
        "auto",
        _proportions,
        "the share of a tile that one product's temporaries may take, or a list with one for each "
        'IPU; "auto" is the largest estimated to fit',
        type=_shares_or_word,
        metavar="SHARE[,SHARE...]|auto",
    )
    max_ipus: int | None = _option(
        None, _optional_count, "the most IPUs that the planner may take, in all replicas", type=int
    )
    optimize: str | None = _option(
        None,
        _goal,
        '"throughput" or "latency": choose whichever of batch_size, batches_per_step, num_ipus and '
        "replicas are not given, within max_ipus",
        choices=GOALS,
    )
    batch_size: int | None = _option(
        None,
        _optional_count,
        "the rows of a micro-batch; a call then takes any number, split and padded",
        type=int,
    )
    host_fallback: bool = _option(
        True,
        flag,
        "whether what the device cannot run goes to the host, and is not refused",
        action=argparse.BooleanOptionalAction,
    )
    buckets: Mapping[str | int, tuple[int, ...]] = _table(
        _buckets,
        "DIMENSION=160,320",
        lambda sizes: [int(size) for size in sizes.split(",")],
        "sizes for a dimension, by name or axis; a call is padded to the smallest that holds it",
    )
    pad_values: Mapping[str, float] = _table(
        _pad_values, "INPUT=NUMBER", float, "what fills an input up to its bucket; by default zero"
    )
    state: Mapping[str, str | int] = _table(
        _state,
        "INPUT=OUTPUT",
        str,
        "inputs that stay on the device, each with the name or place of the output that feeds it",
    )
    popart_options: Mapping[str, Any] = _table(
        popart_options,
        "NAME=VALUE",
        _json_or_word,
        "fields of PopART's SessionOptions, nested ones by dotted name; the simulator ignores them",
        str.partition,
    )
    engine_options: Mapping[str, str] = _table(
        engine_options, "NAME=VALUE", str, "options of Poplar's engine", str.partition
    )
    weights: str = _choice(
        "float",
        ("float", *WEIGHT_BITS),
        'how matrices and embedding tables are stored; "int8" and "int4" round them',
    )
    # The options that the user named, which tells a default from the same value given.
    named: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, declared in DECLARATIONS.items():
            object.__setattr__(self, name, declared.check(name, getattr(self, name)))
        if self.split_at and self.num_ipus not in ("auto", len(self.split_at) + 1):
            raise OptionError(
                f"split_at makes {len(self.split_at) + 1} stages, but num_ipus is {self.num_ipus}."
            )
        shares, ipus = self.available_memory_proportion, self.ipus_asked_for
        if isinstance(shares, tuple) and len(shares) != ipus:
            raise OptionError(
                f"available_memory_proportion lists {len(shares)} IPU(s), but the model is to take "
                f"{ipus}. Give one share for each IPU, or one number for all."
            )
        needed = self.replicas * (1 if isinstance(ipus, str) else ipus)
        if self.max_ipus and needed > self.max_ipus:
            raise OptionError(
                f"max_ipus is {self.max_ipus}, but the IPUs and replicas asked for make {needed}."
            )

    def fixes(self, name: str) -> bool:
        """Whether a search must leave this option as it is."""
        return name in self.named or getattr(self, name) != KEYWORD_DEFAULTS[name]

    @property
    def ipus_asked_for(self) -> int | str:
        """The IPUs of one replica, by whichever option fixes them, or "auto"."""
        shares = self.available_memory_proportion
        if self.split_at:
            return len(self.split_at) + 1
        return (
            len(shares) if isinstance(shares, tuple) and self.num_ipus == "auto" else self.num_ipus
        )

    @property
    def most_ipus(self) -> int:
        """The most IPUs that one replica may take."""
        return min(MAX_IPUS, self.max_ipus // self.replicas) if self.max_ipus else MAX_IPUS

    @property
    def micro_batches(self) -> int:
        """The micro-batches of one step, over all replicas."""
        return self.batches_per_step * self.replicas


_DECLARED = [f for f in fields(Options) if f.metadata]
DECLARATIONS: Mapping[str, Declaration] = {f.name: f.metadata[Declaration] for f in _DECLARED}
# As a keyword, an option that is empty by default is None.
KEYWORD_DEFAULTS = {f.name: None if f.default in ((), MISSING) else f.default for f in _DECLARED}


def with_option_keywords(without: Collection[str] = ()) -> Callable[[_Function], _Function]:
    """Show the options in a function's signature and docstring, in place of its `**options`."""

    def decorate(function: _Function) -> _Function:
        signature, taken = (
            inspect.signature(function),
            [n for n in DECLARATIONS if n not in without],
        )
        *own, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(n, keyword, default=KEYWORD_DEFAULTS[n]) for n in taken]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        described = (
            textwrap.fill(f"    {name}: {DECLARATIONS[name].text}.", 96, subsequent_indent=" " * 8)
            for name in taken
        )
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *described])
        return function

    return decorate


def options_for(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Options:
    """The options that a function decorated by `with_option_keywords` was given."""
    for name in keywords.keys() - inspect.signature(function).parameters.keys():
        raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}")
    return Options(**keywords, named=frozenset(keywords))
