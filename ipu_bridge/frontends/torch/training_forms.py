"""Rewrite, while a module is exported, the calls whose training the exporter would lose."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from ipu_bridge.frontends.torch.extremes import EXTREMES
from ipu_bridge.frontends.torch.training_operators import stop_gradient, training_batch_norm

_SELU_LIMIT = 1.7580993408473766  # SELU approaches minus this, which alpha dropout drops to


@dataclass(frozen=True)
class _Cumulative:
    """Stands for `momentum=None`, for which BatchNorm would read its counter into Python."""

    norm: Any


class TrainingForms(TorchFunctionMode):  # type: ignore[misc]
    """Makes stopped gradients, running statistics and random masks explicit."""

    def __init__(self, module: Any, statistics: Collection[str], counters: Collection[str]) -> None:
        """BatchNorm's operator will update the buffers `statistics`, and the host `counters`.

        This sets attributes of the module, which the caller restores.
        """
        super().__init__()
        self._statistics = {id(module.get_buffer(key)) for key in statistics}
        self._counters = {id(module.get_buffer(key)) for key in counters}
        self._forms = {**_FORMS, **EXTREMES, functional.batch_norm: self._batch_norm}
        for norm in cumulative_norms(module):
            norm.momentum = _Cumulative(norm)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.add_ and id(args[0]) in self._counters:
            return args[0]
        tracked = any(map(has_gradient, _pytree.tree_leaves((args, kwargs))))
        if tracked and not torch.is_grad_enabled():
            args, kwargs = _pytree.tree_map(_detached, (args, kwargs))
            tracked = False
        result = self._forms.get(func, func)(*args, **kwargs)
        # As after `detach`, `.data` or `torch.tensor`.
        if tracked and _is_float(result) and not result.requires_grad:
            return stop_gradient(result)
        return result

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: Any = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        zeros, ones = (torch.full(input.shape[1:2], x, dtype=input.dtype) for x in (0, 1))
        affine = (ones if weight is None else weight, zeros if bias is None else bias)
        if id(running_mean) in self._statistics:
            return training_batch_norm(input, *affine, running_mean, running_var, momentum, eps)
        if running_mean is not None:
            if isinstance(momentum, _Cumulative):
                momentum = 1 / momentum.norm.num_batches_tracked
            x, axes = _detached(input), [0, *range(2, input.dim())]
            _blend((running_mean, running_var), (x.mean(axes), x.var(axes)), momentum)
        return training_batch_norm(input, *affine, zeros, ones, 0.0, eps)


def cumulative_norms(module: Any) -> list[Any]:
    """The BatchNorms whose running statistics are plain averages over all batches."""
    kind = torch.nn.modules.batchnorm._BatchNorm
    norms = (part for part in module.modules() if isinstance(part, kind))
    return [norm for norm in norms if norm.momentum is None and norm.track_running_stats]


def has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _detached(x: Any) -> Any:
    return stop_gradient(x.detach()) if has_gradient(x) else x


def _blend(running: Iterable[Any], batch: Iterable[Tensor], momentum: Any) -> None:
    for old, new in zip(running, batch, strict=True):
        old.copy_(old * (1 - momentum) + new * momentum)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        x = _detached(input).flatten(2)
        _blend((running_mean, running_var), (x.mean(2).mean(0), x.var(2).mean(0)), momentum)
    return functional.instance_norm(input, weight=weight, bias=bias, eps=eps)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *_: Any, **__: Any
) -> Tensor:
    """The padding's row gets no gradient. The other options were refused, or change nothing."""
    rows = functional.embedding(input, weight)
    if padding_idx is None or not rows.requires_grad:
        return rows
    is_padding = input == padding_idx % weight.shape[0]
    return torch.where(is_padding.unsqueeze(-1), _detached(rows), rows)


def _layer_by_layer(rnn: Callable[..., Any]) -> Callable[..., Any]:
    """The export of a plain RNN leaves out the dropout between its layers."""

    def form(x: Tensor, hidden: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        weights, has_biases, layers, p, training, bidirectional, batch_first = others
        each, finals = len(weights) // layers, []
        for index, initial in enumerate(hidden.chunk(layers)):
            x = functional.dropout(x, p, training) if index else x
            own = weights[index * each : (index + 1) * each]
            x, final = rnn(
                x, initial, own, has_biases, 1, 0.0, training, bidirectional, batch_first
            )
            finals.append(final)
        return x, torch.cat(finals)

    return form


def _factors(x: Tensor, axes: int, p: float) -> Tensor:
    """Dropout's random factors, one for each position along the first `axes` axes."""
    shape = (*x.shape[:axes], *[1] * (x.dim() - axes))
    return functional.dropout(torch.ones(shape, dtype=x.dtype), p)


def _channel_dropout(batched_rank: int | None) -> Callable[..., Tensor]:
    """An input of another rank than `batched_rank` has no batch axis. With None, all have one."""

    def form(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training:
            return input
        factors = _factors(input, 2 if batched_rank in (None, input.dim()) else 1, p)
        return input.mul_(factors) if inplace else input * factors

    return form


def _alpha_dropout(by_channel: bool) -> Callable[..., Tensor]:
    def form(
        input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
    ) -> Tensor:
        if not training:
            return input
        kept = _factors(input, 2 if by_channel else input.dim(), p) * (1 - p)
        scale = 0.0 if p == 1 else 1 / math.sqrt((_SELU_LIMIT**2 * p + 1) * (1 - p))
        result = (input * kept + (kept - 1 + p) * _SELU_LIMIT) * scale
        return input.copy_(result) if inplace else result

    return form


_FORMS: dict[Any, Callable[..., Any]] = {
    Tensor.data.__get__: lambda x: x.detach(),  # the export loses track of `.data`
    functional.instance_norm: _instance_norm,
    functional.embedding: _embedding,
    torch.rnn_tanh: _layer_by_layer(torch.rnn_tanh),
    torch.rnn_relu: _layer_by_layer(torch.rnn_relu),
    functional.dropout1d: _channel_dropout(3),
    functional.dropout2d: _channel_dropout(None),
    functional.dropout3d: _channel_dropout(5),
    functional.alpha_dropout: _alpha_dropout(by_channel=False),
    functional.feature_alpha_dropout: _alpha_dropout(by_channel=True),
}
