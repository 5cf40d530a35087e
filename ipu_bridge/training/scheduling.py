"""Keep a torch scheduler in step with a trainer."""

from __future__ import annotations

import logging
from typing import Any

from ipu_bridge.errors import OptionError

_log = logging.getLogger("ipu_bridge")


class Scheduling:
    """Steps a scheduler once for each update. Without one, it does nothing."""

    def __init__(self, scheduler: Any, optimizer: Any, initial_steps: int) -> None:
        """`initial_steps` is the number of updates that the optimizer has taken already."""
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise OptionError(
                "scheduler must be a torch scheduler of the torch optimizer that was given. Our "
                "own optimizers take a function as their learning_rate."
            )
        if hasattr(scheduler, "patience"):
            raise OptionError(
                "ReduceLROnPlateau needs a metric. Leave out scheduler=, and call its step() "
                "yourself: the trainer reads the optimizer's settings before each step."
            )
        self._scheduler, self._taken = scheduler, 0
        # A scheduler for a later phase of training does not count the updates before it.
        self._start = max(initial_steps - getattr(scheduler, "last_epoch", 0), 0)

    def advance(self, updates: int) -> None:
        if self._scheduler is not None:
            for _ in range(updates):
                self._scheduler.step()
            self._taken += updates

    def resume(self, steps: int) -> None:
        """Catch up with a checkpoint, unless the user has restored the scheduler already."""
        steps = max(steps - self._start, 0)
        taken = getattr(self._scheduler, "last_epoch", self._taken)
        if taken > steps:
            _log.warning(
                "The scheduler has taken %d steps and the checkpoint only %d. A scheduler cannot "
                "go back: load the checkpoint into a trainer with a new one.",
                taken,
                steps,
            )
        if self._scheduler is not None and steps > taken:
            self._scheduler.optimizer._opt_called = True  # or torch warns that it steps first
        self.advance(max(steps - taken, 0))
