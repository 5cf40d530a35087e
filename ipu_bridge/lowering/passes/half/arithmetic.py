"""Arithmetic on estimates.

Plain intervals would soon call every value huge. So the sum of two activations (a residual), their
product (a gate) and their quotient (a normalisation) are taken to be no larger than their operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ipu_bridge.lowering.passes.half.estimates import (
    LARGEST_INTEGER,
    ORDINARY_LEAST,
    ORDINARY_PEAK,
    SMALLEST_NORMAL,
    Estimate,
    Stage,
    union,
)

_LIMIT = 1e38  # bounds stop here, so that they stay finite
_LOG_LIMIT = math.log(_LIMIT)


def derived(
    operands: Sequence[Estimate],
    ends: Sequence[float],
    typical: float,
    least: float,
    is_whole: bool = False,
) -> Estimate:
    """A result of `operands` that lies between the smallest and the largest of `ends`."""
    low, high = (min(max(end, -_LIMIT), _LIMIT) for end in (min(ends), max(ends)))
    peak = max(-low, high)
    return Estimate(
        low,
        high,
        typical=min(typical, peak),
        least=1.0 if is_whole else min(max(least, low, -high), _LIMIT),
        stage=max(operand.stage for operand in operands),
        is_whole=is_whole,
        whole_part=peak if is_whole else 0.0,
        has_mask=any(operand.has_mask for operand in operands),
    )


def _within(x: Estimate, peak: float) -> Estimate:
    return replace(x, low=min(max(x.low, -peak), peak), high=max(min(x.high, peak), -peak))


def add(a: Estimate, b: Estimate) -> Estimate:
    ends = (a.low + b.low, a.high + b.high)
    if cancels(a, b):
        least = 0.0
    elif a.is_constant or b.is_constant:
        shift, x = (a, b) if a.is_constant else (b, a)
        # Where x is zero, only the constant is left. That is how an epsilon is used.
        least = x.least if shift.peak == 0 else min(shift.peak, ORDINARY_LEAST)
    else:
        least = max(a.least, b.least)
    total = derived((a, b), ends, max(a.typical, b.typical), least, a.is_whole and b.is_whole)
    if min(a.stage, b.stage) > Stage.COUNTED and not total.is_whole:
        return _within(total, max(a.peak, b.peak))
    return total


def cancels(a: Estimate, b: Estimate) -> bool:
    """Whether the sum ends at zero although its terms do not, as 1 - p does for a probability."""
    ends = ((a.low, b.low), (a.high, b.high))
    return any(abs(x + y) < SMALLEST_NORMAL <= abs(x) < ORDINARY_PEAK for x, y in ends)


def is_mask_factor(factor: Estimate, other: Estimate) -> bool:
    """Whether integers of unknown size multiply an activation, and so are taken for a mask."""
    is_activation = other.stage > Stage.COUNTED and not other.is_whole
    is_unknown = factor.stage is Stage.COUNTED and factor.peak >= LARGEST_INTEGER / 4
    return is_activation and factor.is_whole and is_unknown


def multiply(a: Estimate, b: Estimate, is_summed: bool = False) -> Estimate:
    """The terms of a sum are no gate: the operands of a dot product often peak together."""
    for factor, other in ((a, b), (b, a)):
        if is_mask_factor(factor, other):
            return replace(other, low=min(other.low, 0.0), high=max(other.high, 0.0))
    ends = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    is_whole = a.is_whole and b.is_whole
    result = derived((a, b), ends, a.typical * b.typical, a.least * b.least, is_whole)
    if a.is_constant or b.is_constant:
        return replace(result, is_inverse=a.is_inverse or b.is_inverse)
    if is_whole or a.is_extreme or b.is_extreme:
        return result
    if result.low < 0:
        result = replace(result, least=max(a.least, b.least))
    if a.is_inverse != b.is_inverse:
        return replace(_within(result, ORDINARY_PEAK), typical=1.0)
    if is_summed or a.may_overflow or b.may_overflow or min(a.stage, b.stage) <= Stage.COUNTED:
        return result
    return _within(result, max(a.peak, b.peak))


def reciprocal(x: Estimate) -> Estimate:
    largest, least = 1 / max(x.least, 1 / _LIMIT), 1 / max(x.peak, 1 / _LIMIT)
    ends = (least if x.low >= 0 else -largest, -least if x.high <= 0 else largest)
    typical = largest if x.is_constant else 1 / (x.typical or 1)
    # Dividing by a count does not normalise, so a mean of squares stays as large as they are.
    is_inverse = not (x.is_constant or x.is_whole or x.is_inverse)
    return replace(derived([x], ends, typical, least), is_inverse=is_inverse)


def absolute(x: Estimate) -> Estimate:
    return replace(x, low=max(x.low, -x.high, 0.0), high=x.peak)


def power(x: Estimate, exponent: float) -> Estimate:
    if exponent < 0:
        return reciprocal(power(x, -exponent))

    def raised(size: float) -> float:
        return math.exp(min(exponent * math.log(size), _LOG_LIMIT)) if size > 0 else 0.0

    ends = [raised(absolute(x).low), raised(x.peak)]
    if exponent % 2 == 1 and x.low < 0:
        ends.append(-raised(-x.low))
    is_whole = x.is_whole and exponent % 1 == 0
    result = derived([x], ends, raised(x.typical), raised(x.least), is_whole)
    return replace(result, is_inverse=x.is_inverse)


def exponential(x: Estimate) -> Estimate:
    ends = [math.exp(min(end, _LOG_LIMIT)) for end in (x.low, x.high)]
    return replace(derived([x], ends, 1.0, 0.0), has_mask=False)


def logarithm(x: Estimate) -> Estimate:
    ends = [math.log(max(end, 1 / _LIMIT)) for end in (x.low, x.high)]
    return derived([x], ends, 1.0, ORDINARY_LEAST)


def summed(x: Estimate, terms: float) -> Estimate:
    """A sum of up to `terms` elements."""
    ends = (x.low, x.high, x.low * terms, x.high * terms)
    return derived([x], ends, x.typical * math.sqrt(terms), x.least, x.is_whole)


def selected(choose: Callable[[float, float], float], a: Estimate, b: Estimate) -> Estimate:
    """The elementwise `max` or `min`."""
    both = union([a, b])
    ends = (choose(a.low, b.low), choose(a.high, b.high))
    # A bound that is never reached, such as the largest float, says nothing about the result.
    reached = [x for x in (a, b) if x.high >= ends[0] and x.low <= ends[1]] or [a, b]
    computed = [x for x in reached if not x.is_constant] or reached
    typical = max(ends[0], -ends[1], *(x.typical for x in computed))
    result = derived((a, b), ends, typical, both.least, all(x.is_whole for x in reached))
    return replace(result, whole_part=min(both.whole_part, result.peak))


def rounded(x: Estimate) -> Estimate:
    """A number that is rounded is no activation, so a bound that was only assumed is dropped."""
    low = math.floor(x.low) if x.low > -ORDINARY_PEAK / 2 else min(x.low, -(2.0**15))
    high = math.ceil(x.high) if x.high < ORDINARY_PEAK / 2 else max(x.high, 2.0**15)
    return derived([x], (low, high), max(x.typical, 1.0), 1.0, is_whole=True)
