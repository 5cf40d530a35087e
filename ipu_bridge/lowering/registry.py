"""How an operator rule is declared, and what it may ask of the lowering.

A rule takes a `Context`, the node's inputs in order (None where omitted) and its attributes as
keywords. It returns the node's results: one value, or a tuple of them. An attribute that the rule
does not name is an error, so none is ever ignored.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.values import constant, dims, is_absent, rank
from ipu_bridge.errors import Refusal, Unsupported
from ipu_bridge.lowering.training import Training
from ipu_bridge.lowering.trips import Trips
from ipu_bridge.lowering.unrolling import Unrolling

# What a source value lowers to: a tensor, a sequence of them, or an absent optional.
Item = ir.Value | list[ir.Value] | None

MAX_NODES = 500_000  # of the source, once functions are inlined and loops unrolled
SHORT_LOOP = 32  # up to this many trips, a loop is unrolled so that its trips can be optimised


class NeedsConstant(Unsupported):
    """An operand decides a shape, but is computed at run time."""

    def __init__(self, value: ir.Value, what: str) -> None:
        super().__init__(f"its {what} must be known when compiling, but is computed at run time")
        self.value = value


class Context(Builder, abc.ABC):
    """A builder that also knows the source node being lowered."""

    node: ir.Node
    opset: int  # of the node's domain
    training: Training | None = None
    trips: Trips | None = None  # of the innermost loop whose body is being lowered only once
    has_buckets = False

    def unrolls(self, trips: int) -> bool:
        """Whether to unroll a loop that could be. Padding cannot be followed through a Loop."""
        return trips <= SHORT_LOOP or self.has_buckets

    @functools.cached_property
    def unrolling(self) -> Unrolling:
        return Unrolling(MAX_NODES)

    def wants(self, output: int) -> bool:
        """Whether anything reads this result of the source node."""
        if output >= len(self.node.outputs):
            return False
        value = self.node.outputs[output]
        return value.is_graph_output() or bool(value.uses())

    def array(self, value: ir.Value, what: str) -> Array:
        """The contents of an operand that must be constant; `what` names it in the error."""
        data = constant(value)
        if is_absent(value):
            raise Refusal(
                f"its {what} must be known when compiling, but comes from a tensor without data",
                "Give the model with that tensor's values.",
            )
        if data is None:
            raise NeedsConstant(value, what)
        return data

    def ints(self, value: ir.Value | Sequence[int], what: str) -> list[int]:
        """Integers from a constant operand, or from the attribute that older opsets use."""
        if not isinstance(value, ir.Value):
            return list(value)
        return [int(item) for item in self.array(value, what).ravel()]

    def number(self, value: ir.Value | float, what: str) -> Any:
        """One number from a constant operand, or from the attribute that older opsets use."""
        if not isinstance(value, ir.Value):
            return value
        data = self.array(value, what)
        if data.size != 1:
            raise Refusal(f"its {what} has {data.size} elements instead of one")
        return data.item()

    @abc.abstractmethod
    def call(self, body: ir.Graph, inputs: Sequence[Item]) -> list[Item]:
        """Lower a subgraph of the node in place, and return its results."""

    @abc.abstractmethod
    def standard(
        self, op_type: str, opset: int, inputs: Sequence[Item], attrs: Sequence[ir.Attr], count: int
    ) -> list[Item]:
        """Check and lower one operator of standard ONNX in place, and return `count` results."""

    @abc.abstractmethod
    def attempt(self, body: ir.Graph, trips: Trips) -> contextlib.AbstractContextManager[None]:
        """Add nodes to a loop's body. A problem inside is not recorded, but raises `Refusal`."""


def need_rank(x: ir.Value, least: int, what: str = "input") -> None:
    """Refuse an operand with too few axes, where ONNX's own inference lets it pass."""
    if rank(x) < least:
        raise Refusal(f"its {what} has the shape {dims(x)}, but needs at least rank {least}")


@dataclass(frozen=True)
class Rule:
    """The function that lowers an operator from opset `since` on."""

    function: Callable[..., Any]
    since: int

    @property
    def name(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    @functools.cached_property
    def _keywords(self) -> frozenset[str]:
        parameters = inspect.signature(self.function).parameters.values()
        named = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return frozenset(p.name for p in parameters if p.kind in named)

    def apply(self, g: Context, inputs: Sequence[Item], attrs: Mapping[str, Any]) -> list[Item]:
        """Call the rule, and return its results as a list. An unknown attribute is refused."""
        if unknown := sorted(attrs.keys() - self._keywords):
            raise Unsupported(f"the attribute {unknown[0]}={attrs[unknown[0]]!r} is not supported")
        results = self.function(g, *inputs, **attrs)
        return list(results) if isinstance(results, tuple) else [results]


RULES: dict[tuple[str, str], list[Rule]] = {}  # by domain and operator, the newest first

_Function = TypeVar("_Function", bound=Callable[..., Any])


def rule(*op_types: str, since: int = 1, domain: str = "") -> Callable[[_Function], _Function]:
    """Lower these operators from opset `since` on, until a rule with a later `since` takes over."""

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            versions = RULES.setdefault((domain, op_type), [])
            if any(known.since == since for known in versions):
                raise ValueError(f"{op_type} already has a rule since opset {since}")
            versions.append(Rule(function, since))
            versions.sort(key=lambda known: -known.since)
        return function

    return register


def find_rule(domain: str, op_type: str, opset: int) -> Rule | None:
    return next((r for r in RULES.get((domain, op_type), ()) if r.since <= opset), None)
