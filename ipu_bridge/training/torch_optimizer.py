"""The optimizer that a trainer is given, as parameter groups."""

from __future__ import annotations

from typing import Any

from ipu_bridge.autodiff.optimizers import Groups, Optimizer
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.source import Source


def groups_of(optimizer: Any, source: Source) -> Groups:
    if not isinstance(optimizer, Optimizer):
        raise OptionError("optimizer must be our SGD, Adam, AdamW, RMSprop or LAMB.")
    return Groups([optimizer], dict.fromkeys(source.parameters, 0))
