"""Parameter groups: which settings update which weight, at each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ipu_bridge.autodiff.optimizers.base import Optimizer
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.errors import OptionError


class Groups:
    """One kind of optimizer, with settings of its own for each group of weights.

    Here only the learning rates change between steps. A subclass can read all the numbers from
    elsewhere, and bring state that was built up there.
    """

    # The fields whose values `at` may change. The others stay as they are in `first`.
    variable: frozenset[str] = frozenset({"learning_rate"})
    initial_steps = 0

    def __init__(self, settings: Sequence[Optimizer], group_of: Mapping[str, int]) -> None:
        """`group_of` has the source's names. A weight that it lacks is not trained."""
        self._settings, self.group_of = tuple(settings), group_of
        # The settings when the trainer was made, as plain numbers.
        self.first = tuple(_with_plain_rate(own, 0) for own in settings)
        self.kind, self.max_grad_norm = self.first[0].kind, self.first[0].max_grad_norm
        # If one group needs a velocity, every weight has one.
        self._initial_moments = max((own.initial_moments for own in settings), key=len)
        for own in self.first:
            self._require_alike(own, "differ between parameter groups")

    @property
    def moments(self) -> int:
        """How many tensors of state each weight has."""
        return len(self._initial_moments)

    def at(self, step: int) -> Sequence[Optimizer]:
        """Each group's settings for the update that follows `step` others, as plain numbers."""
        return [_with_plain_rate(own, step) for own in self._settings]

    def initial_moments(self, name: str, shape: Sequence[int]) -> tuple[Array, ...]:
        """The state of a weight before the first step."""
        return tuple(np.full(shape, fill, F32) for fill in self._initial_moments)

    def _require_alike(self, settings: Optimizer, fault: str) -> None:
        first = self.first[0]
        for name in first.shared_settings:
            ours, theirs = getattr(first, name), getattr(settings, name, None)
            if ours != theirs and type(settings) is type(first):
                raise OptionError(f"{name} cannot {fault}; got {ours!r} and {theirs!r}.")
        if settings.kind != first.kind:
            raise OptionError(
                f"The kind of optimizer cannot {fault}; got {first.kind} and {settings.kind}."
            )


def _with_plain_rate(settings: Optimizer, step: int) -> Optimizer:
    if not callable(settings.learning_rate):
        return settings
    return replace(settings, learning_rate=settings.rate_at(step))
