"""Einsum, as batched matrix products between transposes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import I32
from ipu_bridge.dialect.values import dims, rank
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.registry import Context, rule
from ipu_bridge.lowering.rules.matmul import matmul


class _Term(NamedTuple):
    value: ir.Value
    labels: list[str]

    def size(self, labels: Sequence[str]) -> int:
        return math.prod(dims(self.value)[self.labels.index(label)] for label in labels)

    def arranged(self, g: Context, *groups: Sequence[str]) -> ir.Value:
        """The tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return g.reshape(g.transpose(self.value, order), list(map(self.size, groups)))


@rule("Einsum")
def einsum(g: Context, *operands: ir.Value, equation: str) -> ir.Value:
    labels, wanted = _parse(equation, operands)
    terms = [_diagonals(g, _Term(*pair)) for pair in zip(operands, labels, strict=True)]
    terms = _without_broadcast_axes(g, terms, equation)
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        result = _contract(g, result, other, {*wanted, *(x for t in terms for x in t.labels)})
    return _summed(g, result, wanted).arranged(g, *([label] for label in wanted))


def _parse(equation: str, operands: Sequence[ir.Value]) -> tuple[list[list[str]], list[str]]:
    """An ellipsis becomes the labels ...2, ...1, counted from its right end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    unfit = Refusal(f"its equation {equation!r} does not fit shapes {[dims(x) for x in operands]}")

    def spelled(text: str, spread: int) -> list[str]:
        before, dots, after = text.partition("...")
        if spread < 0 or not all(map(str.isalpha, before + after)):
            raise unfit
        return [*before, *(f"...{i}" for i in range(spread if dots else 0, 0, -1)), *after]

    texts = left.split(",")
    spreads = [rank(x) - len(t.replace("...", "")) for x, t in zip(operands, texts, strict=False)]
    labels = list(map(spelled, texts, spreads))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = spelled(right, max(spreads))
    fits = len(texts) == len(operands) and list(map(len, labels)) == list(map(rank, operands))
    if not fits or len({x for term in labels for x in term}.intersection(wanted)) != len(wanted):
        raise unfit
    return labels, wanted


def _diagonals(g: Context, term: _Term) -> _Term:
    for label in dict.fromkeys(term.labels):
        places = [axis for axis, other in enumerate(term.labels) if other == label]
        if len(places) == 1:
            continue
        shape = dims(term.value)
        if len({shape[axis] for axis in places}) > 1:
            raise Refusal(f"the axes labelled {label!r} of {shape} differ in size")
        size, rest = shape[places[0]], [a for a in range(len(shape)) if a not in places]
        flat = g.transpose(term.value, [*rest, *places])
        flat = g.reshape(flat, [*(shape[axis] for axis in rest), size ** len(places)])
        step = sum(size**power for power in range(len(places)))
        value = g.gather(flat, np.arange(size, dtype=I32) * step, -1)
        term = _Term(value, [*(term.labels[axis] for axis in rest), label])
    return term


def _without_broadcast_axes(g: Context, terms: Sequence[_Term], equation: str) -> list[_Term]:
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, dims(term.value), strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise Refusal(f"{label!r} in {equation!r} is both {sizes[label]} and {size} long")
    kept = [[x for x in t.labels if t.size([x]) == sizes.get(x, 1)] for t in terms]
    return [
        _Term(g.reshape(term.value, [term.size([x]) for x in labels]), labels)
        for term, labels in zip(terms, kept, strict=True)
    ]


def _summed(g: Context, term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(g.reduce("ReduceSum", term.value, axes), [x for x in term.labels if x in kept])


def _contract(g: Context, a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _summed(g, a, {*needed, *b.labels}), _summed(g, b, {*needed, *a.labels})
    batch = [x for x in a.labels if x in b.labels and x in needed]
    inner = [x for x in a.labels if x not in needed]
    rows = [x for x in a.labels if x not in b.labels]
    columns = [x for x in b.labels if x not in a.labels]
    leading = [batch] if batch else []
    left, right = a.arranged(g, *leading, rows, inner), b.arranged(g, *leading, inner, columns)
    product = matmul(g, left, right) if inner else g.mul(left, right)
    shape = [a.size([x]) for x in batch + rows] + [b.size([x]) for x in columns]
    return _Term(g.reshape(product, shape), batch + rows + columns)
