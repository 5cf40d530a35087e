"""Where the windows of a convolution or a pool lie, with `auto_pad` and `ceil_mode` resolved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import Refusal

Ints = Sequence[int] | None
SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """The windows along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.before + self.size + self.after - self.extent
        if not self.ceil_mode:
            return room // self.stride + 1
        last = -(-room // self.stride)
        # A window that would start in the padding at the end is dropped.
        return last + (last * self.stride < self.before + self.size)

    def floored(self) -> Window:
        """The same windows without `ceil_mode`, by adding padding at the end."""
        plain = replace(self, ceil_mode=False)
        if plain.count == self.count:
            return plain
        reach = (self.count - 1) * self.stride + self.extent
        return replace(plain, after=max(0, reach - self.before - self.size))

    def positions(self) -> Array:
        """What each window reads, as [count, kernel]. Padding lies outside range(size)."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def coverage(self, with_padding: bool = False) -> Array:
        """How many elements each window holds. What `ceil_mode` adds is never counted."""
        low, high = (-self.before, self.size + self.after) if with_padding else (0, self.size)
        starts = np.arange(self.count) * self.stride - self.before
        first, end = (
            np.clip(-((starts - e) // self.dilation), 0, self.kernel) for e in (low, high)
        )
        return end - first


def declared_windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """The attributes, checked and with their defaults. SAME padding is left to the caller."""
    if auto_pad not in ("", "NOTSET", "VALID", *SAME):
        raise Refusal(f"its auto_pad {auto_pad!r} is not one that ONNX defines")
    n = len(sizes)
    strides, dilations = strides or [1] * n, dilations or [1] * n
    pads = pads if pads and auto_pad in ("", "NOTSET") else [0] * 2 * n
    fits = 0 < n == len(kernel) == len(strides) == len(dilations) == len(pads) / 2
    if not fits or min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Refusal(
            f"kernel {list(kernel)}, strides {list(strides)}, dilations {list(dilations)} and "
            f"pads {list(pads)} do not fit the spatial shape {tuple(sizes)}"
        )
    axes = zip(sizes, kernel, strides, dilations, pads[:n], pads[n:], strict=True)
    return [Window(*axis) for axis in axes]


def sliding_windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    is_pool: bool = False,
) -> list[Window]:
    """A pool keeps one window that passes its input by less than a stride.

    ONNX Runtime and Paddle both do, because they round the count of windows toward zero.
    """
    windows = []
    for w in declared_windows(sizes, kernel, strides, dilations, pads, auto_pad):
        if auto_pad in SAME:
            reach = (w.size - 1) // w.stride * w.stride + w.extent
            windows.append(share_padding(w, reach - w.size, auto_pad))
        else:
            windows.append(replace(w, ceil_mode=bool(ceil_mode) or (is_pool and w.count < 1)))
    if any(w.count < 1 for w in windows):
        extents = [w.extent for w in windows]
        raise Refusal(f"its window {extents} is larger than the input {tuple(sizes)} with its pads")
    return windows


def share_padding(window: Window, total: int, auto_pad: str) -> Window:
    total = max(0, total)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def window_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    """The attributes that the dialect's convolutions and pools share."""
    plain = [w.floored() for w in windows]
    return {
        "kernel_shape": [w.kernel for w in plain],
        "strides": [w.stride for w in plain],
        "pads": [w.before for w in plain] + [w.after for w in plain],
    }
