"""Tell when float32 is too short for float64 numbers."""

from __future__ import annotations

import numpy as np

from ipu_bridge.base.dtypes import F32, Array

_SINGLE_COUNTS_TO, _DOUBLE_COUNTS_TO = 2.0**24, 2.0**53
_SHARE_OF_SPREAD = 1e-3


def lost_in_float32(data: Array) -> float:
    """The largest change that narrowing makes, if it is more than a loss of needless digits; or 0.

    That is so if it loses whole units, as of a time stamp, or blurs how the numbers differ.
    """
    if not data.size:
        return 0.0
    low, high = float(data.min()), float(data.max())
    magnitude = max(-low, high)
    blurs_from = _SHARE_OF_SPREAD * (high - low) if high > low else np.inf
    if magnitude < _SINGLE_COUNTS_TO and magnitude / _SINGLE_COUNTS_TO < blurs_from:
        return 0.0
    counted = data[np.abs(data) < _DOUBLE_COUNTS_TO]  # larger ones are masks or bounds
    change = float(np.abs(counted - counted.astype(F32)).max(initial=0))
    return change if change >= min(0.5, blurs_from) else 0.0
