"""What can be known of a value's numbers without running the model.

Constants, dtypes and shapes give facts. The rest is one assumption: a float input or a layer's
result is an *ordinary activation*, which is about 1 and stays within `ORDINARY_PEAK`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipu_bridge.base.dtypes import BOOL, F16, F32, HALF_MAX, Array, DType
from ipu_bridge.dialect.broadcasts import unrepeated

ORDINARY_PEAK = 2.0**10
ORDINARY_LEAST = 2.0**-10  # a layer's result below this is taken for noise around zero
SMALLEST_NORMAL = 2.0**-14  # below this, half precision loses digits
LARGEST_COUNT = 2.0**11  # up to here, half precision holds every whole number
LARGEST_INTEGER = 2.0**32

_MASK_BELOW = -9984.0  # -10000, as bfloat16 rounds it
_MASK_ABOVE = 1e9  # a mask that is subtracted
_MOST_ELEMENTS_STUDIED = 2**18  # a larger constant is a weight, and only its range is read


class Stage(enum.IntEnum):
    """How far a value is from exact numbers. A result is at the latest stage of its operands."""

    CONSTANT = enum.auto()
    COUNTED = enum.auto()  # computed from integers, as positions and counts are
    INPUT = enum.auto()  # computed from float inputs, before any layer
    TRANSFORM = enum.auto()  # computed from one fixed linear map of those, as a spectrum is
    ACTIVATION = enum.auto()


@dataclass(frozen=True, slots=True)
class Estimate:
    """The finite elements of one value. The defaults describe an ordinary activation."""

    low: float = -ORDINARY_PEAK
    high: float = ORDINARY_PEAK
    typical: float = 1.0  # the magnitude to expect of its larger elements
    least: float = ORDINARY_LEAST  # the smallest magnitude that differs from zero in earnest
    stage: Stage = Stage.ACTIVATION
    is_whole: bool = False
    whole_part: float = 0.0  # the largest whole number that it holds, perhaps beside fractions
    is_inverse: bool = False  # it is the reciprocal of a computed value
    has_mask: bool = False  # it depends on a constant that may stand for minus infinity

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_constant(self) -> bool:
        return self.stage is Stage.CONSTANT

    @property
    def may_overflow(self) -> bool:
        return self.peak > HALF_MAX

    @property
    def is_tiny(self) -> bool:
        return 0 < self.typical < SMALLEST_NORMAL

    @property
    def is_extreme(self) -> bool:
        """Whether even its typical elements are outside half precision's range."""
        return self.is_tiny or self.typical > HALF_MAX

    @property
    def is_exact_in_half(self) -> bool:
        return self.is_whole and self.peak <= LARGEST_COUNT

    def negated(self) -> Estimate:
        return replace(self, low=-self.high, high=-self.low)


ORDINARY = Estimate()


def whole_numbers(low: float, high: float) -> Estimate:
    peak = max(-low, high)
    typical = peak if peak <= 256 else 1.0  # quantised bytes use their whole range
    return Estimate(low, high, typical, 1.0, Stage.COUNTED, is_whole=True, whole_part=peak)


def of_dtype(element: DType) -> Estimate:
    """An input of which only the dtype is known. It is as near zero as its dtype allows."""
    if element == BOOL:
        return whole_numbers(0, 1)
    if element.kind in "iu":
        return whole_numbers(float(np.iinfo(element).min), float(np.iinfo(element).max))
    return Estimate(least=0.0, stage=Stage.INPUT)


def of_constant(data: Array) -> Estimate:
    data = unrepeated(data)
    is_studied = data.size <= _MOST_ELEMENTS_STUDIED
    if data.dtype == F16 and not is_studied:  # it is in range, and NumPy is slow to search it
        return Estimate(stage=Stage.CONSTANT)
    if data.dtype == F16:
        data = data.astype(F32)
    low, high = (float(data.min()), float(data.max())) if data.size else (0.0, 0.0)
    has_mask = (low <= _MASK_BELOW and high <= HALF_MAX) or high >= _MASK_ABOVE
    if not np.isfinite([low, high]).all():
        data = data[np.isfinite(data)]
        low, high = float(data.min(initial=0)), float(data.max(initial=0))
    peak = max(-low, high)
    is_whole = data.dtype.kind != "f"
    least = 1.0 if is_whole else min(peak, ORDINARY_LEAST)
    if is_studied and not is_whole:
        least = float(np.abs(data).min(where=data != 0, initial=peak or 1.0))
        is_whole = least >= 1 and peak <= LARGEST_INTEGER and bool((data == np.rint(data)).all())
    whole_part = peak if is_whole else 0.0
    return Estimate(low, high, peak, least, Stage.CONSTANT, is_whole, whole_part, has_mask=has_mask)


def of_absent(element: DType, size: int) -> Estimate:
    """A weight without data is taken to be as trained weights are: of both signs, and within 1."""
    if element.kind != "f":
        return replace(of_dtype(element), stage=Stage.CONSTANT)
    if element == F16 and size > _MOST_ELEMENTS_STUDIED:
        return Estimate(stage=Stage.CONSTANT)
    return Estimate(-1, 1, stage=Stage.CONSTANT)


def union(parts: Sequence[Estimate]) -> Estimate:
    """A value whose elements each come from one of `parts`."""
    if len(parts) == 1:
        return parts[0]
    return Estimate(
        low=min(part.low for part in parts),
        high=max(part.high for part in parts),
        typical=max(part.typical for part in parts),
        least=min(part.least for part in parts),
        stage=max(part.stage for part in parts),
        is_whole=all(part.is_whole for part in parts),
        whole_part=max(part.whole_part for part in parts),
        is_inverse=all(part.is_inverse or part.is_constant for part in parts),
        has_mask=any(part.has_mask for part in parts),
    )
