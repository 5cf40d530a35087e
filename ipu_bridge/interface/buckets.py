"""A dimension that is compiled for a few sizes, and the outputs' axes that follow it."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from ipu_bridge.errors import InputError


@dataclass(frozen=True)
class Dimension:
    label: str | int  # as the user named it
    sizes: tuple[int, ...]  # ascending
    axes: tuple[tuple[int, int], ...]  # where it occurs: an input's position, and the axis

    def __str__(self) -> str:
        return f"axis {self.label}" if isinstance(self.label, int) else repr(self.label)

    def bucket_for(self, size: int, input_name: str) -> int:
        """The smallest bucket that holds `size`."""
        if size > self.sizes[-1]:
            raise InputError(
                f"The input {input_name!r} has {size} along {self}, and the largest bucket is "
                f"{self.sizes[-1]}. Cut the input, or compile with a larger bucket."
            )
        return self.sizes[bisect.bisect_left(self.sizes, size)]


class SizeRule(NamedTuple):
    """An output axis's size: `scale * ((factor * n + offset) // divisor) + shift`.

    Chains of strided windows, slices, padding and resizing all give sizes of this form.
    """

    scale: int
    factor: int
    offset: int
    divisor: int
    shift: int
    least: int = 0  # a pool keeps one window even of an input that is shorter than it
    limit: int | None = None  # the most that it can be, where the model truncates its input

    def size_at(self, n: int) -> int:
        steps = (self.factor * n + self.offset) // self.divisor
        size = max(self.least, self.scale * steps + self.shift)
        return size if self.limit is None else min(size, self.limit)


SAME_SIZE = SizeRule(scale=1, factor=1, offset=0, divisor=1, shift=0)


class Cut(NamedTuple):
    """An axis of an output that is cut back to what the unpadded input would give."""

    output: int
    axis: int
    dimension: int  # its position among the model's bucketed dimensions
    rule: SizeRule
