"""Compare a capture's results with those of the live model."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ipu_bridge.base.dtypes import Array

_HALF_TOLERANCE = 2e-2


def varied(example: Array) -> Array:
    """The example, with noise if it is uniform, which would hide a dropped sum or product."""
    if example.dtype.kind in "biu" or not example.size or example.min() != example.max():
        return example
    noise = np.random.default_rng(0).random(example.shape)
    # Probabilities and labels stay between 0 and 1, which a loss may insist on.
    if 0 < example.max() <= 1:
        return np.asarray(example * (1 - noise / 2), example.dtype)
    return np.asarray(example + noise, example.dtype)


def distance(got: Array, wanted: Array) -> float:
    """The largest difference. It is infinite where only one of the two is finite, or NaN."""
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    errors = np.abs(got[differs] - wanted[differs])
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))


def difference(
    captured: Sequence[Array],
    expected: Sequence[Array],
    tolerance: float,
    state: Collection[str] = (),
    slack: Sequence[float] = (),
) -> str | None:
    """How two lists of results differ, which end with the new values of `state`.

    `tolerance` is a share of each result's largest value, and `slack` is added to it.
    """
    if len(captured) != len(expected):
        return f"it has {len(captured)} outputs, not {len(expected)}"
    labels = [f"output {index}" for index in range(len(expected) - len(state))]
    labels += [f"the buffer {key!r}" for key in state]
    for index, (got, wanted) in enumerate(zip(captured, expected, strict=True)):
        if got.shape != wanted.shape:
            return f"{labels[index]} has shape {got.shape}, not {wanted.shape}"
        limit = slack[index] if slack else 0.0
        if wanted.dtype.kind not in "biu":
            sizes = np.abs(wanted.astype(np.float64))
            share = tolerance if wanted.itemsize > 2 else _HALF_TOLERANCE
            limit += share * sizes[np.isfinite(sizes)].max(initial=0)
        if (error := distance(got, wanted)) > limit:
            return f"{labels[index]} is off by up to {error:.3g}"
    return None
