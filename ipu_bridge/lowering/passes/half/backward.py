"""Find the values that half precision would spoil, from a graph's outputs to its inputs.

A node needs some things of its operands for its own sake, as a logarithm does near zero. It also
passes on the uses for which its result would be spoiled. No other use travels, so a region of
float32 ends at the first value that half precision holds well enough.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from ipu_bridge.dialect.operators import (
    OPERATORS,
    PRODUCTS,
    KernelKind,
    Numerics,
    Results,
    operators_with,
)
from ipu_bridge.dialect.values import dtype, is_pinned
from ipu_bridge.lowering.passes.half import arithmetic
from ipu_bridge.lowering.passes.half.estimates import LARGEST_COUNT, Estimate, Stage
from ipu_bridge.lowering.passes.half.forward import Estimates, data_operands, is_square
from ipu_bridge.lowering.passes.half.uses import Use, spoiled

_PASS_MASKS_ON = operators_with(Numerics.PASSES_MASKS)
_KEEP_MAGNITUDE = operators_with(Numerics.KEEPS_MAGNITUDE) | PRODUCTS
_SOFTMAXES = operators_with(KernelKind.SOFTMAX)
_SELECTIONS = frozenset({"Max", "Min", "Clip", "Relu"})
_FACTORS = frozenset({"Mul", "Div", "Pow"}) | PRODUCTS
_EVERY_DIGIT = Use.INDEX | Use.DIGITS | Use.ANGLE
_RANGE = Use.LARGE | Use.SMALL


@dataclass
class Needs:
    """The values that must be float32, each with the uses that say so, and who reads them so."""

    values: dict[ir.Value, Use] = field(default_factory=dict)
    read_by: dict[ir.Node, list[ir.Value]] = field(default_factory=dict)

    def add(self, value: ir.Value, uses: Use, estimates: Estimates) -> bool:
        """Note the uses for which half precision would spoil `value`, and say if there are any."""
        if dtype(value).kind != "f":
            return False
        if value.producer() in estimates.layers:  # no index is worth a layer in float32
            uses &= ~_EVERY_DIGIT
        found = spoiled(uses, estimates[value])
        if found:
            self.values[value] = self.values.get(value, Use.NONE) | found
        return bool(found)


def find_needs(graph: ir.Graph, estimates: Estimates, outputs: Mapping[ir.Value, Use]) -> Needs:
    needs, masking = Needs(), feeding_only_softmax(graph)
    for value, uses in outputs.items():
        needs.add(value, uses, estimates)
    for node in reversed(graph):
        wanted = Use.NONE
        for value in node.outputs:
            wanted |= needs.values.get(value, Use.NONE)
        for value, uses in _operand_uses(node, wanted, estimates, node in masking):
            if needs.add(value, uses, estimates):
                needs.read_by.setdefault(node, []).append(value)
    return needs


def feeding_only_softmax(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose results reach only a Softmax, as an attention mask does."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in _PASS_MASKS_ON and all(
            not value.is_graph_output()
            and all(user.op_type == "Softmax" or user in found for user in value.consumers())
            for value in node.outputs
        ):
            found.add(node)
    return found


def _operand_uses(
    node: ir.Node, wanted: Use, estimates: Estimates, is_masking: bool
) -> Iterator[tuple[ir.Value, Use]]:
    """`wanted` holds the uses for which the node's results need float32."""
    values = data_operands(node)
    if node.op_type == "Loop":  # its body takes its operands for exact inputs
        yield from ((value, _RANGE | Use.DIGITS) for value in values)
        return
    if dtype(values[0]).kind != "f":
        return
    given, result = [estimates[value] for value in values], estimates[node.outputs[0]]
    if node in estimates.layers:
        yield from zip(values, _layer_uses(node, wanted, given), strict=True)
        return
    shared = _passed_on(node, wanted, given) | _own_uses(node, given, result)
    for index, (value, x) in enumerate(zip(values, given, strict=True)):
        uses = shared
        if node.op_type in _FACTORS and not result.is_tiny:
            uses |= Use.SMALL
        if _has_pole_at_zero(node, index, given):
            uses |= Use.POLE
        if node.op_type == "Mul" and arithmetic.is_mask_factor(x, given[1 - index]):
            uses &= ~(Use.LARGE | Use.LOGIT)
        # Positions and time steps are often subtracted, so they stay exact among themselves.
        is_counting = x.stage is result.stage is Stage.COUNTED and x.peak > LARGEST_COUNT
        if is_counting and not is_masking and not OPERATORS[node.op_type].exact:
            uses |= Use.DIGITS
        yield value, uses


def _layer_uses(node: ir.Node, wanted: Use, given: list[Estimate]) -> Iterator[Use]:
    """A layer stays in half precision unless it is a spectrum, or meets extreme numbers."""
    is_spectrum = Use.LOGARITHM in wanted or (is_pinned(node) and node.op_type in PRODUCTS)
    is_norm = OPERATORS[node.op_type].kernel is KernelKind.NORMALIZATION
    is_wide = bool(wanted) or is_norm or any(x.is_extreme for x in given[:2])
    for index, x in enumerate(given):
        uses = Use.DIGITS if is_spectrum else Use.NONE
        if is_wide or is_spectrum or x.is_extreme:
            uses |= Use.LARGE
        is_factor = index < 2 and (node.op_type in PRODUCTS or index == 0)
        yield uses | Use.SMALL if is_factor else uses


def _passed_on(node: ir.Node, wanted: Use, given: list[Estimate]) -> Use:
    uses = wanted & _EVERY_DIGIT
    if node.op_type in _KEEP_MAGNITUDE or node.op_type in _FACTORS:
        uses |= wanted
    if Use.WHOLE in wanted and not OPERATORS[node.op_type].exact:
        uses |= Use.DIGITS
    if is_square(node) or (node.op_type == "Pow" and given[1].low > 1):
        uses &= ~Use.POLE  # half precision holds the root of a number that is too small for it
    if Use.POLE in wanted and node.op_type in ("Add", "Sub"):
        second = given[1].negated() if node.op_type == "Sub" else given[1]
        if arithmetic.cancels(given[0], second):
            uses |= Use.INDEX
    return uses


def _own_uses(node: ir.Node, given: list[Estimate], result: Estimate) -> Use:
    """What the operator needs of all its operands, whatever its result is for."""
    operator, element = OPERATORS[node.op_type], dtype(node.outputs[0])
    numerics = operator.numerics
    if node.op_type in _SOFTMAXES:
        return Use.LOGIT
    if Numerics.ROUNDS in numerics or (node.op_type == "Cast" and element.kind in "iu"):
        return Use.INDEX
    if Numerics.PERIODIC in numerics:
        return Use.ANGLE
    if Numerics.COMPARES in numerics or (node.op_type == "Cast" and element.kind == "b"):
        return _comparison_uses(node, given)
    uses = Use.NONE
    if node.op_type == "Log":
        uses |= Use.LOGARITHM
    if Numerics.POLE_AT_ONE in numerics and (given[0].low < 0 or node.op_type != "Log1p"):
        ends_at_pole = math.isclose(given[0].low, -1, rel_tol=0.01)
        uses |= Use.INDEX if ends_at_pole else Use.DIGITS
    if node.op_type == "Sub" and all(x.low >= 0 and x.may_overflow for x in given):
        uses |= Use.DIGITS  # a difference of squares, as in a variance
    if node.op_type == "Sub" and _is_fraction(given):
        uses |= Use.INDEX
    levels_off = operator.results is Results.BOUNDED or node.op_type in _SELECTIONS
    if not levels_off and not result.may_overflow:
        uses |= Use.LARGE  # this node brings the range back
    return uses


def _is_fraction(given: list[Estimate]) -> bool:
    """Whether a difference is between a coordinate and a rounded one, as in `x - floor(x)`."""
    whole = [x for x in given if x.is_whole]
    if len(whole) != 1 or any(x.is_constant for x in given):
        return False
    # What a comparison gives is a mask, and so are integers that are taken from an activation.
    is_before_layers = all(x.stage <= Stage.INPUT for x in given)
    return whole[0].peak > 1 and (whole[0].stage >= Stage.INPUT or is_before_layers)


def _comparison_uses(node: ir.Node, given: list[Estimate]) -> Use:
    """An activation that a layer has rounded is compared as it is, unless the bound is tiny."""
    computed = [x for x in given if not x.is_constant]
    uses = _RANGE
    if all(x.stage <= Stage.INPUT or x.is_whole for x in computed):
        uses |= Use.DIGITS
    is_with_zero = node.op_type in ("Sign", "Cast")
    if is_with_zero or any(x.is_constant and (x.is_tiny or x.peak == 0) for x in given):
        uses |= Use.POLE
    return uses


def _has_pole_at_zero(node: ir.Node, index: int, given: list[Estimate]) -> bool:
    if node.op_type == "Div":
        return index == 1
    if node.op_type == "Pow":
        return index == 0 and given[1].low < 1
    return Numerics.POLE_AT_ZERO in OPERATORS[node.op_type].numerics
