"""PopTorch's optimizers: torch's, with further keywords and with state that comes from a device.

`step` runs on the CPU. As in PopTorch it is torch's own, and reads none of the further keywords.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from ipu_bridge.autodiff import optimizers as device
from ipu_bridge.compat.poptorch.errors import BadState, require
from ipu_bridge.compat.poptorch.logs import log_once

_Group = Mapping[str, Any]
_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32}
_TWO_MOMENTS = {
    **_COMMON,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


class VariableAttributes:
    """Which settings the program means to change after compiling. Here the others may too."""

    def __init__(
        self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]
    ) -> None:
        self._variable = set(variable_attributes)
        self._allowed = list(allowed_attributes)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._known(attr))

    def _known(self, attr: str) -> str:
        require(attr in self._allowed, f"Unknown attribute {attr}; there are {self._allowed}.")
        return attr


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Takes the arguments of the torch class beside it and its own, with None for any default."""

    # The keywords that torch lacks, with their defaults. Each becomes an attribute.
    _own_keywords: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, params: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        own = _without_none({name: kwargs.pop(name, None) for name in self._own_keywords})
        bound = inspect.signature(super().__init__).bind(params, *args, **kwargs)
        for_torch = _without_none(bound.arguments)
        super().__init__(**for_torch)
        for name, default in self._own_keywords.items():
            setattr(self, name, own.get(name, default))
        for name, dtype in self._accumulation_types().items():
            require(
                dtype in (torch.float16, torch.float32),
                f"Accumulation types must be either torch.float32 or torch.float16; {name} is not.",
            )
        allowed = [*self.defaults, "loss_scaling"]
        self.variable_attrs = VariableAttributes([*for_torch, *own], allowed)
        self._state_dict: dict[str, Any] = {"ipu_state": None, "ipu_param": None}
        self.ipu_state_is_dirty = False  # the device has yet to get `_state_dict`
        self.host_state_is_dirty = False  # the device has stepped since `_state_dict` was read

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and the device's state as "ipu_state" and "ipu_param"."""
        return self.get_state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _require_device_state(state)
        super().load_state_dict(state)
        self.set_state_dict(state)

    def get_state_dict(self) -> dict[str, Any]:
        return {**self._state_dict, **super().state_dict()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        _require_device_state(state)
        self._state_dict = dict(state)
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False

    def has_state(self) -> bool:
        return all(self._state_dict[key] is not None for key in ("ipu_state", "ipu_param"))

    def __getstate__(self) -> dict[str, Any]:
        self.state_dict()  # a compiled model replaces this method with one that reads the device
        kept = [*self._own_keywords, "variable_attrs", "_state_dict"]
        return {
            **super().__getstate__(),
            **{name: getattr(self, name) for name in kept},
            "ipu_state_is_dirty": self.has_state(),
            "host_state_is_dirty": False,
        }

    @property
    def _ipu_bridge_keeps_velocity(self) -> bool:
        return not self.variable_attrs.isConstant("momentum")

    def _accumulation_types(self) -> dict[str, torch.dtype]:
        names = (name for name in self._own_keywords if name.endswith("accum_type"))
        return {name: getattr(self, name) for name in names}

    def _shared_settings(self, group: _Group) -> dict[str, Any]:
        if torch.float16 in self._accumulation_types().values():
            log_once("ipu_bridge keeps the optimizer's sums in float32, whatever its accum_type.")
        limit = float(getattr(self, "max_grad_norm", math.inf))
        return {
            "learning_rate": float(group["lr"]),
            "weight_decay": float(group["weight_decay"]),
            "max_grad_norm": None if limit == math.inf else limit,
        }

    def _adam_settings(self, group: _Group) -> dict[str, Any]:
        beta1, beta2 = map(float, group["betas"])
        return self._shared_settings(group) | {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": float(group["eps"]),
            "bias_correction": bool(getattr(self, "bias_correction", True)),
        }


class SGD(Optimizer, torch.optim.SGD):  # type: ignore[misc]
    """`use_combined_accum` and `velocity_scaling` choose a layout in memory, and are ignored."""

    _own_keywords: ClassVar = {
        **_COMMON,
        "velocity_scaling": 1.0,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }

    def __init__(self, params: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        if self.use_combined_accum:
            self.variable_attrs._allowed.append("velocity_scaling")
            for group in (self.defaults, *self.param_groups):
                group.setdefault("velocity_scaling", self.velocity_scaling)

    def _ipu_bridge_settings(self, group: _Group) -> device.Optimizer:
        return device.SGD(
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            nesterov=bool(group["nesterov"] and group["momentum"]),
            **self._shared_settings(group),
        )


class Adam(Optimizer, torch.optim.Adam):  # type: ignore[misc]
    _own_keywords: ClassVar = {**_TWO_MOMENTS, "max_grad_norm": math.inf}

    def _ipu_bridge_settings(self, group: _Group) -> device.Optimizer:
        kind = device.AdamW if group.get("decoupled_weight_decay") else device.Adam
        return kind(**self._adam_settings(group))


class AdamW(Optimizer, torch.optim.AdamW):  # type: ignore[misc]
    _own_keywords: ClassVar = {**_TWO_MOMENTS, "max_grad_norm": math.inf, "bias_correction": True}

    def _ipu_bridge_settings(self, group: _Group) -> device.Optimizer:
        return device.AdamW(**self._adam_settings(group))


class RMSprop(Optimizer, torch.optim.RMSprop):  # type: ignore[misc]
    _own_keywords: ClassVar = {**_TWO_MOMENTS, "use_tf_variant": False}

    def _ipu_bridge_settings(self, group: _Group) -> device.Optimizer:
        return device.RMSprop(
            alpha=float(group["alpha"]),
            epsilon=float(group["eps"]),
            momentum=float(group["momentum"]),
            centered=bool(group["centered"]),
            tf_variant=bool(self.use_tf_variant),
            **self._shared_settings(group),
        )


class _TorchLamb(torch.optim.Optimizer):  # type: ignore[misc]
    """LAMB on the CPU, which torch lacks."""

    bias_correction: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        max_weight_norm: float = 65500.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "max_weight_norm": max_weight_norm})
        self.max_weight_norm = max_weight_norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, group)
        return loss

    def _update(self, weight: torch.Tensor, group: _Group) -> None:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        state["step"] = state.get("step", 0) + 1
        mean = state.setdefault("exp_avg", torch.zeros_like(weight))
        square = state.setdefault("exp_avg_sq", torch.zeros_like(weight))
        mean.lerp_(weight.grad, 1 - beta1)
        square.lerp_(weight.grad.square(), 1 - beta2)
        if self.bias_correction:
            mean, square = (
                mean / (1 - beta1 ** state["step"]),
                square / (1 - beta2 ** state["step"]),
            )
        direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        wanted, length = min(float(weight.norm()), group["max_weight_norm"]), direction.norm()
        trust = wanted / length if wanted and length else 1.0
        weight -= group["lr"] * trust * direction


class LAMB(Optimizer, _TorchLamb):
    _own_keywords: ClassVar = {**_TWO_MOMENTS, "bias_correction": True}

    def _ipu_bridge_settings(self, group: _Group) -> device.Optimizer:
        limit = float(group["max_weight_norm"])
        return device.LAMB(
            max_weight_norm=None if limit == math.inf else limit, **self._adam_settings(group)
        )


def _without_none(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _require_device_state(state: Mapping[str, Any]) -> None:
    if not state:
        raise BadState("Cannot load optimizer state dictionary because it is empty.")
    if not {"ipu_state", "ipu_param"} <= state.keys():
        raise BadState(
            "Only IPU optimizer states can be loaded: those that an optimizer of poptorch.optim "
            'gave, with "ipu_state" and "ipu_param".'
        )
