"""Estimate every value of a graph, from its inputs to its outputs."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.broadcasts import unrepeated
from ipu_bridge.dialect.operators import (
    DATA,
    MATRIX_PRODUCTS,
    MOVEMENT,
    OPERATORS,
    POSITION_OUTPUTS,
    PRODUCTS,
    KernelKind,
    Numerics,
    Results,
    operators_with,
)
from ipu_bridge.dialect.values import (
    attributes,
    constant,
    dims,
    dtype,
    is_absent,
    is_pinned,
    operands,
    scalar,
)
from ipu_bridge.lowering.passes.half import arithmetic
from ipu_bridge.lowering.passes.half.estimates import (
    ORDINARY,
    ORDINARY_LEAST,
    Estimate,
    Stage,
    of_absent,
    of_constant,
    of_dtype,
    union,
    whole_numbers,
)

_SUMS = operators_with(Numerics.SUMS)
_LAYERS = PRODUCTS | operators_with(KernelKind.NORMALIZATION) | operators_with(KernelKind.RECURRENT)
_MOST_LEVELS = 256  # of a quantised weight, on either side of zero
_MOST_COORDINATES = 4  # a product with so few terms transforms points, and is no layer


def data_operands(node: ir.Node) -> list[ir.Value]:
    role = OPERATORS[node.op_type].role
    return [v for index, v in enumerate(node.inputs) if v is not None and role(index) == DATA]


def is_square(node: ir.Node) -> bool:
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


class Estimates:
    """The estimate of each value in a graph, and which of its nodes are layers.

    A layer is a product, norm or recurrence whose result is assumed to be an ordinary activation.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.layers: set[ir.Node] = set()
        self._known = {value: of_dtype(dtype(value)) for value in graph.inputs}
        self._terms = _terms_of_sums(graph)
        for node in graph:
            for index, value in enumerate(node.outputs):
                self._known[value] = self._result(node, index)

    def __getitem__(self, value: ir.Value) -> Estimate:
        if value not in self._known and is_absent(value):
            self._known[value] = of_absent(dtype(value), math.prod(dims(value)))
        if value not in self._known:
            data = constant(value)  # None for a trainable weight, which may become anything
            self._known[value] = ORDINARY if data is None else of_constant(data)
        return self._known[value]

    def _result(self, node: ir.Node, index: int) -> Estimate:
        element = dtype(node.outputs[index])
        if POSITION_OUTPUTS.get(node.op_type) == index:
            return whole_numbers(0, dims(operands(node)[0])[attributes(node)["axis"]] - 1)
        if element.kind == "b" or node.op_type == "Loop":
            return of_dtype(element)
        if index and node.op_type in _LAYERS:
            return ORDINARY
        found = self._first_result(node)
        if element.kind in "iu":
            limits = of_dtype(element)
            found = found if found.is_whole else arithmetic.rounded(found)
            is_bitwise = node.op_type.startswith("Bitwise")
            fits = not is_bitwise and limits.low <= found.low and found.high <= limits.high
            return whole_numbers(found.low, found.high) if fits else limits
        if found.is_constant:  # constants that are chosen from at run time
            return replace(found, stage=Stage.COUNTED if found.is_whole else Stage.INPUT)
        return found

    def _first_result(self, node: ir.Node) -> Estimate:
        given = [self[value] for value in data_operands(node)]
        x = given[0]
        if node.op_type in PRODUCTS:
            return self._product(node, given)
        if node.op_type in _LAYERS:
            self.layers.add(node)
            return ORDINARY
        match node.op_type:
            case "Add":
                return arithmetic.add(*given)
            case "Sub":
                return arithmetic.add(x, given[1].negated())
            case "Mul" if is_square(node):
                return arithmetic.power(x, 2)
            case "Mul" if x.is_whole and x.peak <= _MOST_LEVELS and is_absent(node.inputs[1]):
                # Levels times a scale without data are a weight, which is taken to be within 1.
                step = 1 / max(x.peak, 1)
                return arithmetic.multiply(x, Estimate(-step, step, step, stage=Stage.CONSTANT))
            case "Mul":
                return arithmetic.multiply(x, given[1], node.outputs[0] in self._terms)
            case "Div":
                return arithmetic.multiply(x, arithmetic.reciprocal(given[1]))
            case "Pow":
                return _power(*given)
            case "Mod":
                ends = (-given[1].peak, given[1].peak)
                return arithmetic.derived(given, ends, 1, ORDINARY_LEAST, union(given).is_whole)
            case "Max" | "Min":
                return arithmetic.selected(max if node.op_type == "Max" else min, *given)
            case "Clip":
                for choose, bound in zip((max, min), node.inputs[1:], strict=False):
                    x = x if bound is None else arithmetic.selected(choose, x, self[bound])
                return x
            case "Gelu" | "GeluErf" | "Swish":  # only a layer is followed by these, however narrow
                return replace(_function(node.op_type, x), stage=Stage.ACTIVATION)
            case "Pad":
                return union([x, *(self[fill] for fill in operands(node)[2:])])
            case "ReduceSum" | "CumSum" | "ScatterReduce":
                return arithmetic.summed(union(given), _terms_added(node))
            case "ReduceProd":
                size = arithmetic.power(arithmetic.absolute(x), _terms_added(node))
                return replace(size, low=-size.high if x.low < 0 else size.low, typical=1.0)
        return _function(node.op_type, union(given))

    def _product(self, node: ir.Node, given: list[Estimate]) -> Estimate:
        a, b, *bias = given
        terms: float = _terms_multiplied(node)
        weights = next((v for v in operands(node)[:2] if self[v].is_constant), None)
        is_short = node.op_type in MATRIX_PRODUCTS and terms <= _MOST_COORDINATES
        is_filter_bank = weights is not None and min(a.low, b.low) >= 0
        if weights is not None and is_filter_bank:
            terms = max(1.0, terms * _density(weights, self[weights].peak))
        result = arithmetic.summed(arithmetic.multiply(a, b), terms)
        result = arithmetic.add(result, *bias) if bias else result
        if is_filter_bank:
            return replace(result, least=(b if a.is_constant else a).least)
        if is_short or (a.is_whole and b.is_whole):
            return result
        self.layers.add(node)
        is_transform = weights is not None and max(a.stage, b.stage) <= Stage.INPUT
        stage = Stage.TRANSFORM if is_transform else Stage.ACTIVATION
        if is_pinned(node) or a.is_extreme or b.is_extreme or any(x.may_overflow for x in bias):
            # Only a constant passes its scale on. Otherwise every later layer would inherit it.
            inherits = any(x.is_constant and x.is_extreme for x in given)
            typical = result.typical if inherits else 1.0
            return Estimate(result.low, result.high, typical, stage=stage)
        return Estimate(stage=stage)


def _terms_of_sums(graph: ir.Graph) -> set[ir.Value]:
    """The values whose elements are added up, perhaps after being moved."""
    found: set[ir.Value] = set()
    for node in reversed(graph):
        is_total = node.op_type in _SUMS and OPERATORS[node.op_type].kernel is not KernelKind.POOL
        if is_total or (node.op_type in MOVEMENT and not found.isdisjoint(node.outputs)):
            found.update(data_operands(node))
    return found


def _terms_added(node: ir.Node) -> int:
    shape, attrs = dims(operands(node)[0]), attributes(node)
    if node.op_type == "ScatterReduce":
        return shape[attrs["axis"]] + 1 if attrs["reduction"] == "sum" else 1
    axes = attrs["axes"] if "axes" in attrs else [int(scalar(node.inputs[1]) or 0)]
    return math.prod(shape[axis] for axis in axes)


def _terms_multiplied(node: ir.Node) -> int:
    x, weights = operands(node)[:2]
    if node.op_type in MATRIX_PRODUCTS:
        return dims(x)[-1]
    return math.prod(dims(weights)) // dims(node.outputs[0])[1]


def _density(weights: ir.Value, peak: float) -> float:
    """The mean weight as a share of the largest."""
    data = constant(weights)
    if data is None or not peak:
        return 1.0
    return min(1.0, float(unrepeated(data).mean(dtype=F32)) / peak)


def _power(base: Estimate, exponent: Estimate) -> Estimate:
    if exponent.is_constant:
        return union([arithmetic.power(base, end) for end in {exponent.low, exponent.high}])
    logarithm = arithmetic.logarithm(arithmetic.absolute(base))
    size = arithmetic.exponential(arithmetic.multiply(logarithm, exponent))
    return replace(size, low=-size.high) if base.low < 0 else size


def _function(op_type: str, x: Estimate) -> Estimate:
    """The result of an operator that has one operand, or treats its operands alike."""
    operator = OPERATORS[op_type]
    match op_type:
        case "Neg":
            return x.negated()
        case "Abs":
            return arithmetic.absolute(x)
        case "Relu":
            return replace(x, low=max(x.low, 0.0), high=max(x.high, 0.0))
        case "Sqrt":
            return arithmetic.power(x, 0.5)
        case "Reciprocal":
            return arithmetic.reciprocal(x)
        case "Exp":
            return arithmetic.exponential(x)
        case "Expm1" | "Sinh" | "Cosh":
            size = arithmetic.exponential(x if op_type == "Expm1" else arithmetic.absolute(x))
            return replace(size, low=-size.high, least=x.least)
        case "Log" | "Log1p":
            return arithmetic.logarithm(x if op_type == "Log" else replace(x, high=x.high + 1))
        case "Softplus":
            return arithmetic.derived([x], (0, max(x.high, 1)), max(x.typical, 1), 0)
        case "Sigmoid" | "Softmax":
            return Estimate(0, 1, least=0, stage=x.stage)
        case "HardSigmoid":
            return Estimate(0, 1, stage=x.stage)
        case "Sign":
            return whole_numbers(-1, 1)
    if Numerics.ROUNDS in operator.numerics:
        return x if x.is_whole else arithmetic.rounded(x)
    if operator.results is Results.BOUNDED:
        typical = 1.0 if op_type == "Cos" else min(x.typical, 1.0)
        return Estimate(-1, 1, typical, stage=x.stage)
    if Numerics.KEEPS_MAGNITUDE not in operator.numerics:
        return Estimate(stage=x.stage)
    if operator.exact or op_type == "Cast":
        return x
    return replace(x, is_whole=False, least=min(x.least, ORDINARY_LEAST))
