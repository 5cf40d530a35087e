"""The settings under which PopART's optimizers compute what ours promise.

PopART clips whatever feeds its last update. That is the gradient only for plain SGD, AdamW, and
Adam without decay; otherwise it is the velocity, or has the decay in it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu_bridge.autodiff.optimizers import SGD, Adam, AdamW, Groups
from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.runtime.popart import sdk

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def device_can_update(groups: Groups) -> bool:
    optimizer = groups.first[0]
    if len(groups.first) > 1 or groups.variable != {"learning_rate"}:
        return False
    if groups.kind not in ("sgd", "adam", "adamw") or (
        isinstance(optimizer, SGD) and optimizer.dampening
    ):
        return False
    if isinstance(optimizer, Adam) and not optimizer.bias_correction:
        return False
    if optimizer.max_grad_norm is None or isinstance(optimizer, AdamW):
        return True
    return not (optimizer.momentum if isinstance(optimizer, SGD) else optimizer.weight_decay)


def updating(recipe: Recipe, rate: float, micro_batches: int) -> Any:
    """The driver's form of the optimizer. `micro_batches` counts those of all processes.

    The driver gives SGD the sum of the gradients, since PopART's mean leaves Nesterov's direct
    term undivided. So the division is moved into the settings, and the velocity is stored as ours.
    """
    optimizer, max_norm = recipe.optimizer.first[0], recipe.optimizer.max_grad_norm
    fixed = optimizer.popart_values()
    fixed |= {"lossScaling": recipe.loss_scale, "defaultWeightDecay": optimizer.weight_decay}
    if isinstance(optimizer, SGD):
        rate /= micro_batches
        fixed["defaultWeightDecay"] *= micro_batches
        fixed["defaultVelocityScaling"] = 1 / micro_batches
        if max_norm is not None:  # SGD clips before it removes the loss scale
            max_norm *= micro_batches * recipe.loss_scale
    values = {key: (float(value), True) for key, value in fixed.items()}
    values["defaultLearningRate"] = (rate, False)
    if max_norm is not None:
        max_norm = min(max_norm, _LARGEST_FLOAT)
    return sdk.driver().OptimizerSettings(optimizer.kind, values, max_norm)


def leaving_gradients(recipe: Recipe) -> Any:
    """An SGD that replaces each weight with minus the sum of its unscaled gradients.

    A rate and a decay of one multiply the old weight by exactly zero. PopART still accumulates,
    and sums over replicas and processes, so each gradient crosses to the host once in a step.
    """
    fixed = {"defaultLearningRate": 1, "defaultWeightDecay": 1, "lossScaling": recipe.loss_scale}
    values = {key: (float(value), True) for key, value in fixed.items()}
    return sdk.driver().OptimizerSettings("sgd", values, None)
