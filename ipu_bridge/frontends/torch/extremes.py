"""Maxima and minima, written so that equal elements get the gradient that torch gives them.

The device's own reductions give each of them the whole gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_bridge.frontends.torch.training_operators import stop_gradient


def _shared(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`amax` and `amin` share the gradient evenly."""

    def form(input: Tensor, dim: Any = (), keepdim: bool = False, **others: Any) -> Tensor:
        dim, keepdim = others.get("axis", dim), others.get("keepdims", keepdim)
        if not input.requires_grad or not input.dim():
            return reduce(input, dim, keepdim)
        axes = tuple(range(input.dim())) if dim in (None, (), []) else dim
        fixed = stop_gradient(input.detach())
        wins = fixed == reduce(fixed, axes, True)
        shares = wins.to(input.dtype) / wins.sum(axes, keepdim=True)
        return (torch.where(wins, input, 0) * shares).sum(axes, keepdim=keepdim)

    return form


def _pairwise(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Of two equal operands, each gets half of the gradient."""

    def form(input: Tensor, other: Tensor, **others: Any) -> Tensor:
        result = extreme(input, other, **others)
        if not result.requires_grad:
            return result
        return torch.where(input == other, input / 2 + other / 2, result)

    return form


def _first(extreme: Callable[..., Any], reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    """Along an axis, `max` and `min` give the gradient to the element whose index they return."""

    def along(input: Tensor, dim: int, keepdim: bool = False, **others: Any) -> Any:
        found = extreme(stop_gradient(input.detach()), dim, keepdim=True)
        results = [input.gather(dim, found.indices), found.indices]
        keeps = others.get("keepdims", keepdim)
        return type(found)(results if keeps else [x.squeeze(dim) for x in results])

    def form(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_pairwise = any(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
        if is_pairwise:
            return _pairwise(extreme)(input, *args, **kwargs)
        if not input.requires_grad or not input.dim():
            return extreme(input, *args, **kwargs)
        if not args and not kwargs:
            return _shared(reduce)(input)
        return along(input, *args, **{"dim" if k == "axis" else k: v for k, v in kwargs.items()})

    return form


def _adaptive(pool: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    """Pooling to one element is exported as a reduction."""

    def form(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
        pooled = pool(input, output_size)
        if pooled.shape[-rank:].numel() > 1:
            return pooled
        return _first(torch.max, torch.amax)(input.flatten(-rank), -1).values.view(pooled.shape)

    return form


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """An element on a bound keeps its gradient, or a weight that starts there would never move."""
    if not input.requires_grad:
        return torch.clamp(input, min, max)
    if min is not None:
        input = torch.where(input < min, min, input)
    return input if max is None else torch.where(input > max, max, input)


def _clamp_max(input: Tensor, max: Any) -> Tensor:
    return _clamp(input, max=max)


def _in_place(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *args, **kwargs: input.copy_(form(input, *args, **kwargs))


EXTREMES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.amax, Tensor.amax], _shared(torch.amax)),
    **dict.fromkeys([torch.amin, Tensor.amin], _shared(torch.amin)),
    **dict.fromkeys([torch.max, Tensor.max], _first(torch.max, torch.amax)),
    **dict.fromkeys([torch.min, Tensor.min], _first(torch.min, torch.amin)),
    **dict.fromkeys([torch.maximum, Tensor.maximum], _pairwise(torch.maximum)),
    **dict.fromkeys([torch.minimum, Tensor.minimum], _pairwise(torch.minimum)),
    **dict.fromkeys([torch.clamp, Tensor.clamp, torch.clip, Tensor.clip], _clamp),
    **dict.fromkeys([torch.clamp_min, Tensor.clamp_min], _clamp),
    **dict.fromkeys([torch.clamp_max, Tensor.clamp_max], _clamp_max),
    **dict.fromkeys([Tensor.clamp_, Tensor.clip_, Tensor.clamp_min_], _in_place(_clamp)),
    Tensor.clamp_max_: _in_place(_clamp_max),
    functional.adaptive_max_pool1d: _adaptive(functional.adaptive_max_pool1d, 1),
    functional.adaptive_max_pool2d: _adaptive(functional.adaptive_max_pool2d, 2),
    functional.adaptive_max_pool3d: _adaptive(functional.adaptive_max_pool3d, 3),
}
