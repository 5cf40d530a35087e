"""How far a tensor is from its reference."""

from __future__ import annotations

import numpy as np

from ipu_bridge.base.dtypes import HALF_MAX, Array


def relative_error(got: Array, expected: Array, is_mask: bool = False) -> float:
    """The largest difference over the largest value; for integers, the share that differs."""
    if got.shape != expected.shape:
        return float("inf")
    if expected.dtype.kind in "biu":
        return float(np.mean(got != expected)) if got.size else 0.0
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    ordinary = np.abs(expected) <= HALF_MAX if is_mask else np.isfinite(expected)
    if not is_mask and not np.array_equal(got[~ordinary], expected[~ordinary], equal_nan=True):
        return float("inf")
    difference = np.abs(got[ordinary] - expected[ordinary]).max(initial=0)
    if not np.isfinite(difference):
        return float("inf")
    return float(difference / (largest(expected[ordinary]) or 1))


def largest(values: Array) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(values.astype(np.float64))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def saturates(got: Array, expected: Array) -> bool:
    """Whether values that should be past half precision's range stopped at its edge."""
    if expected.dtype.kind != "f" or got.shape != expected.shape:
        return False
    beyond = np.isfinite(expected) & (np.abs(expected) > HALF_MAX * 1.001)
    return bool((np.abs(got[beyond]) == HALF_MAX).any())
