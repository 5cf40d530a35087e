"""How images, given as bytes, become a model's input on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipu_bridge.errors import OptionError

SCALES = ("0..1", "-1..1", "0..255", "quantized")
LAYOUTS = ("nhwc_to_nchw", "nchw_to_nhwc")


@dataclass(frozen=True)
class Preprocess:
    """The input becomes uint8, and the model gets `(scaled - mean) / std`.

    Args:
        scale: the range that 0 to 255 is mapped to. "quantized" takes the bytes as the values of
            the model's own input quantisation, less 128 if that is signed.
        mean, std: one number, or one for each channel in the model's order.
        layout: "nhwc_to_nchw" or "nchw_to_nhwc", if images come in the model's other layout.
        reverse_channels: to give RGB images to a BGR model.
    """

    scale: str = "0..1"
    mean: float | Sequence[float] = (0.0,)
    std: float | Sequence[float] = (1.0,)
    layout: str | None = None
    reverse_channels: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("scale", SCALES), ("layout", (None, *LAYOUTS))):
            if getattr(self, name) not in choices:
                raise OptionError(
                    f"preprocess: {name} must be one of {choices}; got {getattr(self, name)!r}."
                )
        for name in ("mean", "std"):
            try:
                numbers = np.ravel(getattr(self, name)).astype(float)
            except (TypeError, ValueError):
                numbers = np.array([np.nan])
            if not (
                numbers.size and np.isfinite(numbers).all() and (name == "mean" or numbers.all())
            ):
                raise OptionError(f"preprocess: {name} cannot be {getattr(self, name)!r}.")
            object.__setattr__(self, name, tuple(numbers.tolist()))


def by_input(given: Any, float_inputs: Sequence[str]) -> dict[str, Preprocess]:
    """From a scale's name or a `Preprocess`, alone or in a dict by input name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if len(float_inputs) != 1:
            raise OptionError(
                f"preprocess must be a dict by name: the float inputs are {list(float_inputs)}."
            )
        given = {float_inputs[0]: given}
    if unknown := given.keys() - set(float_inputs):
        raise OptionError(
            f"preprocess names {unknown.pop()!r}; the float inputs are {list(float_inputs)}."
        )
    return {name: p if isinstance(p, Preprocess) else Preprocess(p) for name, p in given.items()}
