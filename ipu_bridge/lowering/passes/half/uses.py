"""What a value is needed for, and whether half precision would spoil it for that."""

from __future__ import annotations

import enum

from ipu_bridge.lowering.passes.half.estimates import (
    LARGEST_COUNT,
    ORDINARY_PEAK,
    SMALLEST_NORMAL,
    Estimate,
    Stage,
)

# An activation that was scaled or summed past this is a phase, and no longer an activation.
_LARGEST_ACTIVATION_AS_ANGLE = 16 * ORDINARY_PEAK


class Use(enum.Flag):
    NONE = 0
    LARGE = enum.auto()  # its largest elements count, so they must not saturate
    SMALL = enum.auto()  # it counts even if all of it is tiny, as a factor does
    POLE = enum.auto()  # each tiny element counts: a divisor, or under a root or logarithm
    LOGARITHM = enum.auto()  # its quiet elements count as much as its loud ones
    LOGIT = enum.auto()  # a softmax reads it, so a mask in it may saturate
    INDEX = enum.auto()  # it is rounded to an index or a coordinate, so every digit counts
    DIGITS = enum.auto()  # it is compared or subtracted: every digit counts, if it is still exact
    ANGLE = enum.auto()  # a periodic function reads it
    WHOLE = enum.auto()  # it is returned, so its whole numbers must stay whole


def spoiled(uses: Use, x: Estimate) -> Use:
    """Those of `uses` that the value would no longer serve in half precision."""
    if not uses or x.is_exact_in_half:
        return Use.NONE
    is_exact = x.stage <= Stage.INPUT
    verdicts = (
        (Use.LARGE, x.may_overflow),
        (Use.SMALL, x.is_tiny),
        (Use.POLE, x.least < SMALLEST_NORMAL),
        (Use.LOGARITHM, x.stage is Stage.TRANSFORM),
        (Use.LOGIT, x.may_overflow and not x.has_mask),
        (Use.INDEX, True),
        (Use.DIGITS, is_exact or x.is_whole),
        (Use.ANGLE, is_exact or x.is_whole or x.peak > _LARGEST_ACTIVATION_AS_ANGLE),
        (Use.WHOLE, x.whole_part > LARGEST_COUNT),
    )
    found = Use.NONE
    for use, is_spoiled in verdicts:
        if is_spoiled and use in uses:
            found |= use
    return found
