"""Ties a program's optimizer to the training that it steers, and moves state between them."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.compat.poptorch import optim
from ipu_bridge.compat.poptorch.errors import BadState
from ipu_bridge.compat.poptorch.optimizer_settings import Settings
from ipu_bridge.compat.poptorch.training import Training

_STEP = "Step___"
_log = logging.getLogger("ipu_bridge")


class OptimizerLink:
    """As in PopTorch, only an optimizer of `poptorch.optim` sees the device's state."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._settings = optimizer, Settings(optimizer)
        self._engine: Training | None = None

    def settings_to_compile(self) -> Settings:
        if self._has_loaded_state:
            self._settings = Settings(self._optimizer)
        return self._settings

    def connect(self, engine: Training) -> None:
        self._engine, optimizer = engine, self._optimizer
        optimizer._opt_called = True  # or else a scheduler warns that `step` was never called
        if not isinstance(optimizer, optim.Optimizer):
            return
        if optimizer.has_state():
            _load_state(engine, optimizer.get_state_dict())
        optimizer.ipu_state_is_dirty = False
        link = weakref.ref(self)  # the optimizer must not keep a device in use

        def state_dict() -> dict[str, Any]:
            if alive := link():
                alive._receive_state()
            return optimizer.get_state_dict()

        optimizer.state_dict = state_dict  # type: ignore[method-assign]

    def disconnect(self) -> None:
        """The optimizer keeps the state, for the next model that it trains."""
        self._receive_state()
        vars(self._optimizer).pop("state_dict", None)
        self._engine = None

    def set(self, optimizer: Any) -> None:
        settings, engine = Settings(optimizer), self._engine
        if engine:
            engine.set_optimizer(settings)
        self._settings = settings
        if optimizer is not self._optimizer:
            self.disconnect()
            self._optimizer = optimizer
            if engine:
                self.connect(engine)

    def send_loaded_state(self) -> None:
        """Give the device what `load_state_dict` has given the optimizer, with its settings."""
        if self._engine and self._has_loaded_state:
            self.set(self._optimizer)
            self.connect(self._engine)

    @property
    def _has_loaded_state(self) -> bool:
        optimizer = self._optimizer
        is_ours = isinstance(optimizer, optim.Optimizer)
        return is_ours and optimizer.ipu_state_is_dirty and optimizer.has_state()

    def _receive_state(self) -> None:
        engine, optimizer = self._engine, self._optimizer
        if engine and isinstance(optimizer, optim.Optimizer) and not self._has_loaded_state:
            optimizer.set_state_dict({"ipu_state": _state(engine), "ipu_param": _numbers(engine)})
            optimizer.ipu_state_is_dirty = False


def _moment_key(index: int, weight: str) -> str:
    return f"Accl{index}___{weight}"


def _state(engine: Training) -> dict[str, torch.Tensor]:
    """The moments and steps, under PopART's names."""
    now, found = engine.checkpoint(), {}
    for name in engine.trained:
        for index, moment in enumerate(now.tensors[name][1:], 1):
            found[_moment_key(index, name)] = torch.tensor(moment)
        found[_STEP + name] = torch.tensor(now.steps)
    return found


def _numbers(engine: Training) -> dict[str, torch.Tensor]:
    """The settings that are in use, under PopART's names."""
    groups = engine.settings.optimizer.param_groups
    found = {"lossScaling_FLOAT": engine.settings.loss_scale}
    for name in engine.trained:
        group = groups[engine.groups.group_of[name]]
        found[f"learningRate___specific___{name}"] = group["lr"]
        found[f"weightDecay___specific___{name}"] = group["weight_decay"]
    return {key: torch.tensor(float(number)) for key, number in found.items()}


def _load_state(engine: Training, loaded: Mapping[str, Any]) -> None:
    """What the loaded state lacks stays as it is."""
    state, now = loaded["ipu_state"], engine.checkpoint()
    held = _state(engine)
    for key, tensor in state.items():
        if key not in held or tensor.shape != held[key].shape:
            raise BadState(
                f"The optimizer's state holds {key!r} of shape {tuple(tensor.shape)}, which this "
                "model and optimizer do not have."
            )
    steps = {int(tensor) for key, tensor in state.items() if key.startswith(_STEP)} or {now.steps}
    if len(steps) > 1 or min(steps) < 0:
        raise BadState(f"All weights need one count of steps; the state has {sorted(steps)}.")

    def moment(key: str) -> Array:
        return np.array(state.get(key, held[key]).detach().float().numpy(), F32)

    tensors = {
        name: (own[0], *(moment(_moment_key(index, name)) for index in range(1, len(own))))
        for name, own in now.tensors.items()
    }
    engine.restore(replace(now, steps=steps.pop(), tensors=tensors))
    numbers = _numbers(engine)
    for key, number in loaded["ipu_param"].items():
        if key not in numbers or numbers[key] != number:
            _log.warning(
                "The optimizer's settings are taken from its param_groups, and not from the loaded "
                '"ipu_param", where %s differs.',
                key,
            )
            break
