"""What a training backend provides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ipu_bridge._native import IArray


class Stepper(Protocol):
    """One step graph on one device, working on a `State`."""

    def step(self, inputs: Sequence[IArray]) -> float:
        """The mean loss. A training graph then updates the state, or raises `TrainingError`."""

    def push(self) -> None:
        """Bring the device up to date with the state."""

    def pull(self) -> None:
        """Bring the state up to date with the device."""


def diverged(what: str, step: int, kept: int) -> str:
    return (
        f"The {what} is not finite at step {step + 1}. The weights are as they were after step "
        f"{kept}. Check the data for NaN, or lower the learning rate or loss_scale."
    )
