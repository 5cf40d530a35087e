"""How far a tensor is from its reference, over all the micro-batches of a sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import HALF_MAX, Array
from ipu_bridge.dialect.layers import Layer


@dataclass
class Deviation:
    """Takes a tensor part by part, and gives the figures of the whole."""

    is_mask: bool = False
    largest: float = 0.0  # the reference's largest finite magnitude
    saturates: bool = False  # values that should be past half precision's range stopped at its edge
    _difference: float = 0.0
    _scale: float = 0.0

    @property
    def error(self) -> float:
        """The largest difference over the largest value; if not floats, the share that differs."""
        return self._difference / (self._scale or 1)

    def add(self, got: Array, expected: Array) -> None:
        is_text = expected.dtype.kind in "OU"
        if not is_text:
            self.largest = max(self.largest, largest(expected))
        if got.shape != expected.shape:
            self._difference = math.inf
        elif is_text or expected.dtype.kind in "biu":
            self._difference += int(np.count_nonzero(got != expected))
            self._scale += got.size
        else:
            self._add_floats(got.astype(np.float64), expected.astype(np.float64))

    def _add_floats(self, got: Array, expected: Array) -> None:
        ordinary = np.abs(expected) <= HALF_MAX if self.is_mask else np.isfinite(expected)
        difference = float(np.abs(got[ordinary] - expected[ordinary]).max(initial=0))
        if not self.is_mask:
            beyond = ordinary & (np.abs(expected) > HALF_MAX * 1.001)
            self.saturates |= bool((np.abs(got[beyond]) == HALF_MAX).any())
            if not np.array_equal(got[~ordinary], expected[~ordinary], equal_nan=True):
                difference = math.inf
        self._difference = math.inf if math.isnan(difference) else max(self._difference, difference)
        self._scale = max(self._scale, largest(expected[ordinary]))


def relative_error(got: Array, expected: Array) -> float:
    deviation = Deviation()
    deviation.add(got, expected)
    return deviation.error


def output_errors(
    got: Iterable[Sequence[Array]], expected: Sequence[Sequence[Array]]
) -> list[float]:
    """Each output's error. Both arguments hold the outputs of every micro-batch."""
    deviations = [Deviation() for _ in expected[0]]
    for results, references in zip(got, expected, strict=True):
        for deviation, result, reference in zip(deviations, results, references, strict=True):
            deviation.add(_comparable(result), _comparable(reference))
    return [deviation.error for deviation in deviations]


def _comparable(result: Any) -> Array:
    """An output as one array. The host may also give a sequence, a map or nothing."""
    if isinstance(result, dict):
        return np.array(list(result.values()))
    if isinstance(result, list) and result:
        return np.concatenate([_comparable(element).ravel() for element in result])
    return np.asarray([] if result is None else result)


def layer_deviations(
    runs: Iterable[tuple[Mapping[Layer, Array], Mapping[str, Array]]],
) -> dict[Layer, Deviation]:
    """Each run is a micro-batch's layers, and their references by the source's tensor names."""
    found: dict[Layer, Deviation] = {}
    for got, expected in runs:
        for layer, array in got.items():
            if layer.tensor in expected:
                found.setdefault(layer, Deviation(layer.is_mask)).add(array, expected[layer.tensor])
    return found


def largest(values: Array) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(values.astype(np.float64))
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))
