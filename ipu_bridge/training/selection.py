"""Choose the tensors of a source that a trainer changes."""

from __future__ import annotations

import fnmatch
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.optimizers import Groups, Optimizer
from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.base.files import StrPath
from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.frontends.parameters import Parameter
from ipu_bridge.training.barriers import cut_off
from ipu_bridge.training.checkpoint import Checkpoint

# Their own decay acts on the weights, and a regularizer would be added to the gradient as well.
_DECAY_APART = ("adamw", "lamb")
_log = logging.getLogger("ipu_bridge")


@dataclass(frozen=True)
class Selection:
    """The trained tensors, and those that a checkpoint may add to or take from them."""

    parameters: Mapping[str, Parameter]
    optimizer: Groups
    weights: tuple[str, ...]
    statistics: tuple[str, ...]
    # Whether these are weights is our guess, or their gradient is stopped and was not always.
    guessed: frozenset[str]

    def start(self, seed: int) -> Checkpoint:
        """The state before the first step."""
        tensors: dict[str, tuple[Array, ...]] = {}
        for name in (*self.weights, *self.statistics):
            data = np.array(self.parameters[name].data, F32)
            tensors[name] = (data,)
            if name not in self.statistics:
                tensors[name] += self.optimizer.initial_moments(name, data.shape)
        return Checkpoint(self.optimizer.kind, seed, self.optimizer.initial_steps, 0, tensors)

    def check(self, checkpoint: Checkpoint, path: StrPath) -> Checkpoint:
        """Refuse a checkpoint of another model or optimizer.

        Where we only guessed what is a weight, the checkpoint decides. So one that was written by
        a release that guessed otherwise still resumes as it was trained.
        """
        kind, tensors = self.optimizer.kind, self._with_copies(checkpoint.tensors)
        if checkpoint.optimizer != kind:
            raise FileError(f"{path} was trained with {checkpoint.optimizer}, not {kind}.")
        counts = dict.fromkeys([*self.weights, *self.guessed], 1 + self.optimizer.moments)
        counts |= dict.fromkeys(self.statistics, 1)
        other = f"{path} is of another model or optimizer"
        for name, count in counts.items():
            shape, found = self.parameters[name].data.shape, tensors.get(name, ())
            if (found or name not in self.guessed) and [x.shape for x in found] != [shape] * count:
                raise FileError(
                    f"{other}: it lacks {name!r} as float32 {shape} with {count - 1} moments."
                )
        if extra := tensors.keys() - counts.keys():
            raise FileError(f"{other}: it also holds {min(extra)!r}.")
        if not checkpoint.tensors:
            raise FileError(f"{other}: it holds no weights.")
        return replace(checkpoint, tensors=tensors)

    def _with_copies(
        self, tensors: Mapping[str, tuple[Array, ...]]
    ) -> dict[str, tuple[Array, ...]]:
        """Earlier releases kept statistics that layers share once, and constant ones not at all."""
        found = dict(tensors)
        for name in self.statistics:
            parameter = self.parameters[name]
            if parameter.copy_of is not None and name not in found:
                initial = (np.array(parameter.data, F32),)
                found[name] = tensors.get(parameter.copy_of, initial)[:1]
        return found


def select(
    parameters: Mapping[str, Parameter],
    graph: ir.Graph,
    loss: ir.Value,
    frozen: Collection[str],
    optimizer: Groups,
) -> Selection:
    """`frozen` holds names, or patterns with * and ?."""
    free = {
        name: parameter
        for name, parameter in parameters.items()
        if name in optimizer.group_of or parameter.kind == "statistic"
    }
    for pattern in frozen:
        names = [n for n in graph.initializers if n == pattern or fnmatch.fnmatchcase(n, pattern)]
        if not names:
            learnt = [name for name, p in parameters.items() if p.kind == "learnt"]
            raise OptionError(
                f"frozen: nothing matches {pattern!r}. The weights begin {learnt[:8]}."
            )
        copies = [name for name, p in parameters.items() if p.copy_of in names]
        for name in (*names, *copies):
            free.pop(name, None)
    weights = [name for name, parameter in free.items() if parameter.kind == "learnt"]
    if not weights:
        raise OptionError("The model has no weights to train: none is a float that is not frozen.")
    stopped = cut_off(graph, loss, weights)
    weights = [name for name in weights if name not in stopped]
    if not weights:
        raise OptionError("No weight gets a gradient: detach or no_grad stops every path to one.")
    for name in weights:
        _require_plain(name, parameters[name], optimizer)
    statistics = tuple(name for name, parameter in free.items() if parameter.kind == "statistic")
    guessed = frozenset(name for name, parameter in free.items() if parameter.is_guessed)
    if lone := [name for name, parameter in free.items() if parameter.may_be_learnt]:
        _log.warning(
            "%d tensors of one element are taken for constants, and are not trained: %s. If one is "
            "a parameter, export it with a value for each channel. frozen= silences this.",
            len(lone),
            ", ".join(lone[:8]),
        )
    return Selection(parameters, optimizer, tuple(weights), statistics, guessed | stopped)


def _require_plain(name: str, parameter: Parameter, optimizer: Groups) -> None:
    """Refuse those of a Paddle parameter's own settings that no group can stand for."""
    if not parameter.is_registered:
        raise OptionError(
            f"The export trains {name!r}, which is not in the layer's state_dict. Make it "
            "a parameter, or remove the hook, such as weight_norm, that computes it."
        )
    if not _can_decay(parameter, optimizer.kind):
        setting, remedy = "regularizer", "regularizer = None"
    elif optimizer.max_grad_norm is not None and not parameter.is_clipped:
        setting, remedy = "need_clip", "need_clip = True"
    else:
        return
    raise OptionError(
        f"The parameter {name!r} has its own {setting}, which this optimizer cannot follow. "
        f"Freeze it, or set its {remedy}."
    )


def _can_decay(parameter: Parameter, kind: str) -> bool:
    if parameter.regularizer is None:
        return True
    regularizer, strength = parameter.regularizer
    if kind in _DECAY_APART:
        return strength == 0
    return regularizer == "L2Decay" and strength is not None


def own_groups(optimizer: Optimizer, parameters: Mapping[str, Parameter]) -> Groups:
    """One group for each learning rate factor and L2 regularizer that the parameters have."""
    indices = {(1.0, optimizer.weight_decay): 0}
    group_of = {}
    for name, parameter in parameters.items():
        factor, decay = 1.0, optimizer.weight_decay
        if parameter.kind == "learnt":
            factor = parameter.rate_factor
            if parameter.regularizer and optimizer.kind not in _DECAY_APART:
                decay = parameter.regularizer[1] or 0.0
        group_of[name] = indices.setdefault((factor, decay), len(indices))
    return Groups([_adjusted(optimizer, factor, decay) for factor, decay in indices], group_of)


def _adjusted(optimizer: Optimizer, factor: float, decay: float) -> Optimizer:
    def rate(step: int) -> float:
        return factor * optimizer.rate_at(step)

    if factor == 1:
        return replace(optimizer, weight_decay=decay)
    return replace(optimizer, learning_rate=rate, weight_decay=decay)
