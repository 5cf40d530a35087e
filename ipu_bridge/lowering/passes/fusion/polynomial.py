"""Read a few nodes of arithmetic as a polynomial, so that one pattern covers all its spellings."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.dialect.values import operands
from ipu_bridge.lowering.passes.fusion.matching import single_use_producer, uniform

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
MAX_DEPTH = 6
_MAX_TERMS = 4
_MAX_DEGREE = 3

Monomial = tuple[ir.Value, ...]  # its factors; none for the constant term
Terms = Mapping[Monomial, float]


@dataclass(frozen=True)
class Polynomial:
    """A sum of terms in graph values, with the nodes that compute it."""

    terms: Terms
    nodes: tuple[ir.Node, ...] = ()

    @property
    def variables(self) -> set[ir.Value]:
        return {factor for monomial in self.terms for factor in monomial}

    def equals(self, terms: Terms, tolerance: float) -> bool:
        return len(terms) == len(self.terms) and all(
            math.isclose(self.terms.get(_ordered(monomial), math.nan), number, rel_tol=tolerance)
            for monomial, number in terms.items()
        )


def of_value(value: ir.Value, depth: int = MAX_DEPTH) -> Polynomial:
    """Read a value as a polynomial.

    Its variables are the values that have several readers, or are not simple arithmetic.
    """
    if (number := uniform(value)) is not None:
        return Polynomial({(): number})
    node = single_use_producer(value, *ARITHMETIC) if depth else None
    found = None if node is None else of_node(node, depth)
    return found or Polynomial({(value,): 1.0})


def of_node(node: ir.Node, depth: int = MAX_DEPTH) -> Polynomial | None:
    parts = [of_value(value, depth - 1) for value in operands(node)]
    terms = _apply(node.op_type, *(part.terms for part in parts))
    if terms is None or len(terms) > _MAX_TERMS or max(map(len, terms)) > _MAX_DEGREE:
        return None
    return Polynomial(terms, (*(inner for part in parts for inner in part.nodes), node))


def _apply(op_type: str, a: Terms, b: Terms | None = None) -> Terms | None:
    if b is None:
        return _product(a, {(): -1.0})
    if op_type == "Mul":
        return _product(a, b)
    if op_type in ("Add", "Sub"):
        sign = 1 if op_type == "Add" else -1
        return {key: a.get(key, 0.0) + sign * b.get(key, 0.0) for key in {**a, **b}}
    number = b.get(()) if len(b) == 1 else None
    if op_type == "Div":
        return _product(a, {(): 1 / number}) if number else None
    if number in (2, 3):
        return _product(_product(a, a), a if number == 3 else {(): 1.0})
    return None


def _product(a: Terms, b: Terms) -> Terms:
    terms: dict[Monomial, float] = defaultdict(float)
    for left, p in a.items():
        for right, q in b.items():
            terms[_ordered(left + right)] += p * q
    return terms


def _ordered(monomial: Monomial) -> Monomial:
    return tuple(sorted(monomial, key=id))
