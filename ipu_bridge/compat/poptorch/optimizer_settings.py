"""An optimizer's settings as they were when a program handed it over."""

from __future__ import annotations

import collections
import copy
from typing import Any

import torch

from ipu_bridge.autodiff.optimizers import Groups
from ipu_bridge.compat.poptorch.errors import Misuse
from ipu_bridge.errors import OptionError


class Settings:
    """Holds a copy of the optimizer. A trainer reads one at every step, but PopTorch only once."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, torch.optim.Optimizer):
            raise Misuse(
                f"Unsupported optimizer type {type(given).__name__}. Use one of poptorch.optim, or "
                "torch's SGD, Adam, AdamW or RMSprop."
            )
        self.optimizer = object.__new__(type(given))
        # Methods that are bound to the original, as by a scheduler, are left behind.
        vars(self.optimizer).update({k: v for k, v in vars(given).items() if not callable(v)})
        self.optimizer.state = collections.defaultdict(dict)  # a device never sees the host's
        self.optimizer.param_groups = [
            {key: list(x) if key == "params" else copy.deepcopy(x) for key, x in group.items()}
            for group in given.param_groups
        ]
        self.loss_scale = float(getattr(given, "loss_scaling", 1.0))

    def take_over(self, other: Settings, groups: Groups) -> bool:
        """Become the other settings, if a graph that was compiled for `groups` can follow them."""
        own = self.optimizer
        if type(other.optimizer) is not type(own) or other.loss_scale != self.loss_scale:
            return False
        before = dict(vars(own))
        vars(own).update(vars(other.optimizer), state=own.state)
        try:
            if groups.at(1)[0].max_grad_norm == groups.max_grad_norm:
                return True
        except OptionError:
            pass
        vars(own).update(before)
        return False
