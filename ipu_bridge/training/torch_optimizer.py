"""A torch optimizer as parameter groups, whose settings are read from it at every step.

An optimizer of our own may describe itself. `_ipu_bridge_settings(group)` then gives the settings
of a group, and a true `_ipu_bridge_keeps_velocity` lets a momentum of zero rise later.
"""

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ipu_bridge.autodiff.optimizers import SGD, Adam, AdamW, Groups, Optimizer, RMSprop
from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.source import Source
from ipu_bridge.training.checkpoint import Checkpoint
from ipu_bridge.training.selection import own_groups

_SUPPORTED = "our SGD, Adam, AdamW, RMSprop or LAMB, or torch's SGD, Adam, AdamW or RMSprop"
_VARIABLE = frozenset(
    {"learning_rate", "weight_decay", "momentum", "dampening"}
    | {"beta1", "beta2", "alpha", "epsilon", "max_weight_norm"}
)
_VELOCITY = "momentum_buffer"
# torch's names for the moments of each kind. The velocity is there only with a momentum.
_MOMENT_KEYS = {
    "sgd": (_VELOCITY,),
    **dict.fromkeys(["adam", "adamw", "lamb"], ("exp_avg", "exp_avg_sq")),
    "rmsprop": ("square_avg", _VELOCITY),
    "centered_rmsprop": ("square_avg", "grad_avg", _VELOCITY),
}
_log = logging.getLogger("ipu_bridge")


def groups_of(
    optimizer: Any, source: Source, batches_per_step: int = 1, max_grad_norm: float | None = None
) -> Groups:
    """The groups of whichever optimizer a trainer is given."""
    if isinstance(optimizer, Optimizer):
        return own_groups(_clipping(optimizer, max_grad_norm), source.parameters)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(optimizer, torch.optim.Optimizer):
        raise OptionError(f"optimizer must be {_SUPPORTED}; got {type(optimizer).__name__}.")
    return TorchGroups(optimizer, source, batches_per_step, max_grad_norm)


class TorchGroups(Groups):
    """Follows a torch optimizer's `param_groups`, and moves state to and from its `state`."""

    def __init__(
        self,
        optimizer: Any,
        source: Source,
        batches_per_step: int = 1,
        max_grad_norm: float | None = None,
    ) -> None:
        _require_known_step(optimizer)
        self._optimizer, self._members = optimizer, _members(optimizer)
        self._batches_per_step, self._max_grad_norm = batches_per_step, max_grad_norm
        self._describes_itself = hasattr(optimizer, "_ipu_bridge_settings")
        self._parameters: dict[str, Any] = {}
        group_of = {}
        for index, group in enumerate(optimizer.param_groups):
            for name, tensor in zip(source.names_of(group["params"]), group["params"], strict=True):
                if name in group_of:
                    raise OptionError(f"The optimizer lists {name!r} twice. Give it once.")
                group_of[name], self._parameters[name] = index, tensor
        super().__init__(self._read_settings(), group_of)
        first = self.first[0]
        self.variable = _VARIABLE & {field.name for field in fields(first)}
        keeps_velocity = getattr(optimizer, "_ipu_bridge_keeps_velocity", False)
        if keeps_velocity and isinstance(first, SGD | RMSprop):
            self._initial_moments = replace(first, momentum=1.0).initial_moments
        self._keys = _MOMENT_KEYS[self.kind][: self.moments]
        self._learnt = [
            name
            for name, parameter in source.parameters.items()
            if parameter.kind == "learnt" and name in group_of
        ]
        self._without_momentum: set[int] = set()  # the groups that have taken a step with none
        self._take_state()

    def at(self, step: int) -> Sequence[Optimizer]:
        if self._optimizer.state is not self._state:
            raise OptionError(
                "The optimizer's state was replaced after the trainer had copied it and the "
                "weights. Call load_state_dict before making the Trainer, or use load_checkpoint."
            )
        if _members(self._optimizer) != self._members:
            raise OptionError(
                "The optimizer's groups no longer hold the same parameters. Call write_back, and "
                "make a new Trainer."
            )
        settings = self._read_settings()
        for index, own in enumerate(settings):
            self._require_alike(own, "change between steps")
            if isinstance(own, SGD | RMSprop):
                self._check_momentum(index, own)
        # A scheduler warns if it steps before this mark says that the optimizer has.
        self._optimizer._opt_called = True
        if step == 0 and not self._had_state and not self._describes_itself:
            return list(map(self._for_first_step, settings))
        return settings

    def initial_moments(self, name: str, shape: Sequence[int]) -> tuple[Array, ...]:
        moments, held = super().initial_moments(name, shape), self._held(name)
        for key, moment in zip(self._keys, moments, strict=True):
            if key not in held:
                continue
            if tuple(held[key].shape) != tuple(shape):
                raise OptionError(
                    f"The optimizer's {key} of {name!r} has the shape {tuple(held[key].shape)}, "
                    f"not {tuple(shape)}. Its state is of another model."
                )
            np.copyto(moment, held[key].detach().cpu().float().numpy())
        return moments

    def write_state(self, checkpoint: Checkpoint) -> None:
        """Give the torch optimizer these moments and steps, as if it had taken the steps itself."""
        if checkpoint.steps == 0:
            return
        torch = sys.modules["torch"]
        for name in checkpoint.tensors.keys() & self._parameters.keys():
            parameter, moments = self._parameters[name], checkpoint.tensors[name][1:]
            state = {
                key: torch.tensor(moment, dtype=parameter.dtype, device=parameter.device)
                for key, moment in zip(self._keys, moments, strict=True)
            }
            if self.group_of[name] in self._without_momentum:
                state.pop(_VELOCITY, None)
            if self.kind != "sgd":
                state["step"] = torch.tensor(float(checkpoint.steps))
            if state:
                self._optimizer.state[parameter].update(state)

    def _read_settings(self) -> list[Optimizer]:
        optimizer = self._optimizer
        for group in optimizer.param_groups:
            for option in ("amsgrad", "maximize"):
                if group.get(option):
                    raise OptionError(f"PopART's optimizers have no {option}. Leave it False.")
        if self._describes_itself:
            found = list(map(optimizer._ipu_bridge_settings, optimizer.param_groups))
        else:
            found = [_torch_settings(optimizer, group) for group in optimizer.param_groups]
        return [_clipping(settings, self._max_grad_norm) for settings in found]

    def _for_first_step(self, settings: Optimizer) -> Optimizer:
        """torch's velocity starts as the whole gradient."""
        if not isinstance(settings, SGD) or not settings.dampening:
            return settings
        if self._batches_per_step > 1:
            raise OptionError(
                "torch's SGD leaves dampening out of its first update, but the updates of one call "
                "share their settings. Set dampening to 0, or take one update in each call."
            )
        return replace(settings, dampening=0.0)

    def _check_momentum(self, index: int, settings: SGD | RMSprop) -> None:
        first = self.first[index]
        if getattr(settings, "nesterov", False) != getattr(first, "nesterov", False):
            raise OptionError("nesterov cannot change between steps.")
        # While its momentum is zero, torch leaves the velocity alone, which PopART cannot do.
        if settings.momentum and (_VELOCITY not in self._keys or index in self._without_momentum):
            raise OptionError(
                f"The momentum of parameter group {index} rose from 0 to {settings.momentum:g}. "
                "Keep it above 0 from the start, and make a scheduler that sets it before the "
                "Trainer."
            )
        if not settings.momentum and not self._describes_itself:
            self._without_momentum.add(index)

    def _held(self, name: str) -> Mapping[str, Any]:
        state = self._optimizer.state.get(self._parameters[name], {})
        return {key: value for key, value in state.items() if value is not None}

    def _take_state(self) -> None:
        """Note the state that the optimizer has. All weights share one count of steps."""
        self._state = self._optimizer.state  # load_state_dict puts another in its place
        held = {name: self._held(name) for name in self._learnt}
        steps = {int(state["step"]): name for name, state in held.items() if "step" in state}
        self._had_state, self.initial_steps = any(held.values()), max(steps, default=0)
        first = self.first[0]
        counts_steps = isinstance(first, Adam) and first.bias_correction
        if counts_steps and len(steps) > 1:
            raise OptionError(
                f"The optimizer has taken {max(steps)} steps for {steps[max(steps)]!r} but "
                f"{min(steps)} for {steps[min(steps)]!r}, and a trainer has one count for all "
                "weights. Set each state's 'step' alike, or call optimizer.state.clear()."
            )
        is_dampened = any(isinstance(own, SGD) and own.dampening for own in self.first)
        fresh = [name for name, state in held.items() if not state]
        if fresh and self._had_state and (counts_steps or is_dampened):
            _log.warning(
                "%d weights have no optimizer state, though others do: %s. If they get gradients, "
                "they start from zero moments at the others' step, and not as in torch.",
                len(fresh),
                ", ".join(fresh[:8]),
            )


def _clipping(settings: Optimizer, max_grad_norm: float | None) -> Optimizer:
    if max_grad_norm is None:
        return settings
    if settings.max_grad_norm is not None:
        raise OptionError("Give max_grad_norm to the optimizer or to the Trainer, not to both.")
    return replace(settings, max_grad_norm=max_grad_norm)


def _members(optimizer: Any) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _require_known_step(optimizer: Any) -> None:
    """The update runs on the device, so no code in or around the optimizer's `step` would."""
    optim, name = sys.modules["torch"].optim, type(optimizer).__name__
    known = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop)
    if not isinstance(optimizer, known) and not hasattr(optimizer, "_ipu_bridge_settings"):
        raise OptionError(f"optimizer must be {_SUPPORTED}; got {name}.")
    home = getattr(inspect.unwrap(optimizer.step), "__module__", None) or ""
    if not home.startswith(("torch.optim.", "ipu_bridge.")):
        raise OptionError(
            f"The optimizer {name} has a step of its own, which cannot run on the device. "
            f"Use {_SUPPORTED}."
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise OptionError(
            f"The optimizer {name} has a step hook, which cannot run on the device. Remove it."
        )


def _torch_settings(optimizer: Any, group: Mapping[str, Any]) -> Optimizer:
    """Any of the numbers may be a tensor."""
    optim = sys.modules["torch"].optim
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    if isinstance(optimizer, optim.SGD):
        momentum = float(group["momentum"])
        # Without a momentum, torch ignores both of the settings that go with it.
        nesterov = bool(group["nesterov"] and momentum)
        dampening = float(group["dampening"]) if momentum else 0.0
        return SGD(rate, momentum, nesterov, dampening=dampening, weight_decay=decay)
    epsilon = float(group["eps"])
    if isinstance(optimizer, optim.RMSprop):
        alpha, momentum = float(group["alpha"]), float(group["momentum"])
        return RMSprop(rate, alpha, epsilon, momentum, bool(group["centered"]), weight_decay=decay)
    beta1, beta2 = map(float, group["betas"])
    kind = AdamW if group["decoupled_weight_decay"] else Adam
    return kind(rate, beta1, beta2, epsilon, weight_decay=decay)
