"""The settings under which PopART's optimizers compute what ours promise."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ipu_bridge.autodiff.optimizers import LAMB, SGD, Adam, AdamW, Groups, Optimizer, RMSprop
from ipu_bridge.autodiff.recipe import Recipe
from ipu_bridge.runtime.popart import sdk

Values = dict[str, tuple[float, bool]]  # by PopART's keys: each value, and whether it is fixed

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# Our field for each of PopART's keys whose value can be set after compiling.
_FIELDS = {
    "defaultLearningRate": "learning_rate",
    "defaultWeightDecay": "weight_decay",
    "defaultMomentum": "momentum",
    "defaultDampening": "dampening",
    "defaultBeta1": "beta1",
    "defaultBeta2": "beta2",
    "defaultEps": "epsilon",
    "defaultAlpha": "alpha",
    "defaultMaxWeightNorm": "max_weight_norm",
}


@dataclass(frozen=True)
class DeviceOptimizer:
    """The fields of the driver's `OptimizerSettings`."""

    mode: str
    values: Values
    by_weight: Mapping[str, Values] = field(default_factory=dict)
    max_gradient_norm: float | None = None
    decoupled_decay: bool = False
    tensorflow_variant: bool = False

    def for_driver(self) -> Any:
        settings = sdk.driver().OptimizerSettings()
        for name, value in vars(self).items():
            setattr(settings, name, value)
        return settings

    def compiled_in(self) -> dict[str, Any]:
        """All but the values that can be set later."""

        def fixed(values: Values) -> dict[str, float | None]:
            return {key: x if is_fixed else None for key, (x, is_fixed) in values.items()}

        by_weight = {name: fixed(values) for name, values in self.by_weight.items()}
        return asdict(self) | {"values": fixed(self.values), "by_weight": by_weight}


def obstacle_to_updating(groups: Groups) -> str | None:
    """What PopART cannot do of this optimizer, if anything.

    It clips whatever feeds its last update. That is the gradient only for plain SGD, AdamW, LAMB,
    and Adam without decay; otherwise it is the velocity, or has the decay in it.
    """
    first = groups.first[0]
    if any(isinstance(own, SGD) and own.nesterov and own.dampening for own in groups.first):
        return "nesterov with dampening"
    if groups.max_grad_norm is None or isinstance(first, AdamW | LAMB):
        return None
    if isinstance(first, RMSprop):
        return "max_grad_norm with RMSprop"
    if isinstance(first, SGD):
        return "max_grad_norm with momentum" if groups.moments else None
    may_decay = "weight_decay" in groups.variable or any(own.weight_decay for own in groups.first)
    return "max_grad_norm with Adam's weight_decay" if may_decay else None


def moment_prefixes(groups: Groups) -> list[str]:
    """For each of a weight's moments, what PopART puts before the weight's name."""
    numbers = [1, 2, 3]
    if isinstance(first := groups.first[0], RMSprop) and not first.centered:
        numbers.remove(2)  # the mean, whose number the velocity does not take
    return [f"Accl{number}___" for number in numbers[: groups.moments]]


def counts_steps(groups: Groups) -> bool:
    """Whether PopART keeps a count of updates for each weight."""
    return isinstance(first := groups.first[0], Adam) and first.bias_correction


def updating(
    recipe: Recipe, settings: Sequence[Optimizer], group_of: Mapping[str, int], micro_batches: int
) -> DeviceOptimizer:
    """The optimizer with each group's `settings`. `group_of` goes by PopART's names.

    `micro_batches` counts those of one update, in all processes.
    """
    groups, max_norm = recipe.optimizer, recipe.optimizer.max_grad_norm
    values = [_values(groups, own, micro_batches) for own in settings]
    # Each weight with values of its own adds streams, so the largest group is the default.
    ((default, _),) = Counter(group_of.values()).most_common(1)
    first = groups.first[0]
    if max_norm is not None and isinstance(first, SGD):
        max_norm *= micro_batches * recipe.loss_scale  # it clips the sum, with the loss scale
    return DeviceOptimizer(
        _mode(first),
        values[default] | {"lossScaling": (float(recipe.loss_scale), True)},
        {name: _for_one_weight(values[i]) for name, i in group_of.items() if i != default},
        None if max_norm is None else min(max_norm, _LARGEST_FLOAT),
        decoupled_decay=isinstance(first, AdamW | LAMB),
        tensorflow_variant=isinstance(first, RMSprop) and first.tf_variant,
    )


def leaving_gradients(recipe: Recipe) -> DeviceOptimizer:
    """An SGD that replaces each weight with minus the sum of its unscaled gradients.

    A rate and a decay of one multiply the old weight by exactly zero. PopART still accumulates,
    and sums over replicas and processes, so each gradient crosses to the host once in an update.
    """
    fixed = {"defaultLearningRate": 1, "defaultWeightDecay": 1, "lossScaling": recipe.loss_scale}
    return DeviceOptimizer("SGD", {key: (float(value), True) for key, value in fixed.items()})


def _mode(optimizer: Optimizer) -> str:
    if isinstance(optimizer, RMSprop):
        return "CenteredRMSProp" if optimizer.centered else "RMSProp"
    if isinstance(optimizer, Adam):
        mode = "Lamb" if isinstance(optimizer, LAMB) else "Adam"
        return mode if optimizer.bias_correction else f"{mode}NoBias"
    return "SGD"


def _values(groups: Groups, settings: Optimizer, micro_batches: int) -> Values:
    """The values of one group.

    The driver gives SGD the sum of the gradients, since PopART's mean leaves Nesterov's direct
    term undivided. So the division is moved into the values, and the velocity is stored as ours.
    """
    numbers = settings.popart_values()
    numbers["defaultLearningRate"] = settings.rate_at(0)
    numbers["defaultWeightDecay"] = settings.weight_decay
    if isinstance(settings, SGD):
        numbers["defaultLearningRate"] /= micro_batches
        numbers["defaultWeightDecay"] *= micro_batches
        numbers["defaultVelocityScaling"] = 1 / micro_batches
        numbers["defaultDampening"] = settings.dampening
    values = {
        key: (float(x), _FIELDS.get(key) not in groups.variable) for key, x in numbers.items()
    }
    if isinstance(settings, SGD | RMSprop):
        # A weight has a velocity unless its momentum is fixed at zero. Ours all have one, or none.
        if not _has_velocity(groups):
            values["defaultMomentum"] = (0.0, True)
        elif not settings.momentum:
            values["defaultMomentum"] = (0.0, False)
    return values


def _has_velocity(groups: Groups) -> bool:
    """RMSprop's velocity follows its mean square and, if it is centered, its mean."""
    if isinstance(first := groups.first[0], RMSprop):
        return groups.moments > (2 if first.centered else 1)
    return groups.moments > 0


def _for_one_weight(values: Values) -> Values:
    """There, "defaultLearningRate" is "learningRate", and so on."""
    keys = (key.removeprefix("default") for key in values)
    return {key[0].lower() + key[1:]: x for key, x in zip(keys, values.values(), strict=True)}
