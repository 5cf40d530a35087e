"""Rewrite, while a module is exported, the calls that the exporter fails on or gives no shape.

A form takes the call's arguments. It returns `NotImplemented` where the exporter needs no help.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode

from ipu_bridge.frontends.torch.cross_entropy import cross_entropy
from ipu_bridge.frontends.torch.ctc_loss import ctc_loss

Form = Callable[..., Any]
_FORMS: dict[Any, Form] = {functional.ctc_loss: ctc_loss, functional.cross_entropy: cross_entropy}


class _ExportForms(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in the branches of `torch.cond`
            return func(*args, **kwargs)
        if (form := _FORMS.get(func)) and _takes(form, args, kwargs):
            result = form(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)


@contextlib.contextmanager
def export_forms() -> Iterator[None]:
    """A distribution's check of its arguments reads their values, which an export does not have."""
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        with _ExportForms(), _masks_as_given():
            yield
    finally:
        Distribution.set_default_validate_args(validates)


@contextlib.contextmanager
def _masks_as_given() -> Iterator[None]:
    """torch's transformers read a mask's values to see whether it is causal, which no export can.

    The answer only picks a faster kernel, so the mask is applied as any other.
    """
    detect = transformer._detect_is_causal_mask
    transformer._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    try:
        yield
    finally:
        transformer._detect_is_causal_mask = detect


def _takes(form: Form, args: Any, kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError:  # another overload, or `out=`
        return False
    return True


def _form_of(*functions: Any) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(functions, form))
        return form

    return register


def _in_place(form: Form) -> Form:
    def writing(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = (
            form(input, *args, **kwargs) if _takes(form, (input, *args), kwargs) else NotImplemented
        )
        return result if result is NotImplemented else input.copy_(result)

    return writing


def _number_first(function: Form) -> Form:
    """The exporter takes the first operand for a tensor."""

    def form(input: Any, other: Any, **options: Any) -> Any:
        if not isinstance(input, (int, float)) or not isinstance(other, Tensor):
            return NotImplemented
        return function(
            torch.tensor(input, dtype=torch.result_type(input, other)), other, **options
        )

    return form


@_form_of(functional.rrelu)
def _rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    if training:
        return NotImplemented
    return functional.leaky_relu(input, (lower + upper) / 2, inplace)


@_form_of(functional.scaled_dot_product_attention)
def _attention(*args: Any, **kwargs: Any) -> Any:
    """Pins the result's layout under a learnt mask, as T5 and Swin have.

    The exporter's passes pick different kernels for it, and a `view` fits only one of them.
    """
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    if mask is None or not mask.requires_grad:
        return NotImplemented
    result = functional.scaled_dot_product_attention(*args, **kwargs)
    return result.clone(memory_format=torch.contiguous_format)


@_form_of(functional.multi_head_attention_forward)
def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """No form reaches the attention inside it. Asked for weights, it uses plain products."""
    mask = kwargs.get("attn_mask")
    if mask is None or not mask.requires_grad or kwargs.get("need_weights", True):
        return NotImplemented
    result, _ = functional.multi_head_attention_forward(*args, **{**kwargs, "need_weights": True})
    return result, None


@_form_of(torch.cumprod, Tensor.cumprod)
def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Each round doubles the number of factors that a position has."""
    products = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    length, reach = input.shape[dim] if input.dim() else 1, 1
    while reach < length:
        later = products.narrow(dim, reach, length - reach) * products.narrow(
            dim, 0, length - reach
        )
        products, reach = torch.cat([products.narrow(dim, 0, reach), later], dim), 2 * reach
    return products.clone()


@_form_of(functional.adaptive_avg_pool3d)
def _adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    """The mean of a box is the mean along each of its axes in turn."""
    counts = [output_size] * 3 if isinstance(output_size, int) else output_size
    for axis, count in enumerate(counts, input.dim() - 3):
        length = input.shape[axis]
        if count is not None:
            spans = [
                (i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)
            ]
            means = [input.narrow(axis, start, end - start).mean(axis) for start, end in spans]
            input = torch.stack(means, axis)
    return input


@_form_of(torch.cross, Tensor.cross)
def _cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Without `dim`, torch takes the first axis of three elements, and its exporter the last."""
    return torch.linalg.cross(input, other, dim=input.shape.index(3) if dim is None else dim)


def _stable(sort: Form) -> Form:
    """A sort is exported as TopK, which keeps equal values in their order anyway."""

    def form(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool) -> Any:
        return sort(input, dim, descending)

    return form


def _over_all_axes(extreme: Form) -> Form:
    def form(input: Tensor, *, keepdim: bool = False) -> Tensor:
        return extreme(input, list(range(input.dim())), keepdim) if input.dim() else input.clone()

    return form


@_form_of(torch.cdist)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    if (
        p == 2
        and compute_mode != "donot_use_mm_for_euclid_dist"
        and max(x1.shape[-2], x2.shape[-2]) > 25
    ):
        return NotImplemented  # torch takes a matrix product then, which it exports
    gaps = (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs()
    if p == 0:
        return (gaps != 0).sum(-1).to(x1.dtype)
    if p == math.inf:
        return gaps.amax(-1)
    # The root has no slope at zero, where torch's gradient is zero.
    total = gaps.pow(p).sum(-1)
    return torch.where(total == 0, 1.0, total).pow(1 / p) * (total != 0)


@_form_of(torch.index_fill, Tensor.index_fill)
def _index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype == input.dtype:
        return NotImplemented
    return input.index_fill(dim, index, value.to(input.dtype))


@_form_of(torch.index_reduce, Tensor.index_reduce)
def _index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    along = [1] * source.dim()
    along[dim] = -1
    positions = index.long().reshape(along).expand(source.shape)
    return input.scatter_reduce(dim, positions, source, reduce, include_self=include_self)


@_form_of(torch.scatter, Tensor.scatter)
def _scatter_with_reduction(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, reduce: str, value: Any = None
) -> Tensor:
    if not isinstance(src, Tensor):
        src = torch.full(index.shape, value if src is None else src, dtype=input.dtype)
    return input.scatter_reduce(dim, index, src, {"add": "sum", "multiply": "prod"}[reduce])


@_form_of(torch.bucketize)
def _bucketize(input: Any, boundaries: Tensor, **options: Any) -> Any:
    """The exporter reads a scalar's value."""
    if not isinstance(input, Tensor) or input.dim() or "out" in options:
        return NotImplemented
    return torch.bucketize(input.reshape(1), boundaries, **options).reshape(())


@_form_of(Tensor.__setitem__)
def _assign_by_mask(input: Tensor, mask: Any, value: Any) -> Any:
    """One value for all chosen positions needs no list of them, whose length would be unknown."""
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.uint8):
        return NotImplemented
    rest = input.dim() - mask.dim()
    if isinstance(value, Tensor):
        leading = max(value.dim() - rest, 0)
        if math.prod(value.shape[:leading]) != 1:
            return NotImplemented
        value = value.reshape(value.shape[leading:]).to(input.dtype)
    else:
        value = torch.full((), value, dtype=input.dtype)
    input.copy_(torch.where(mask.bool().reshape((*mask.shape, *[1] * rest)), value, input))
    return None


def _drawn_in_float32(draw: Form) -> Form:
    """The host has no kernel that draws halves."""

    def form(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        like = args[0].dtype if args and isinstance(args[0], Tensor) else None
        if (dtype or like) != torch.float16:
            return NotImplemented
        drawn = draw(*args, dtype=torch.float32, **options)
        if draw in (torch.rand, torch.rand_like):
            drawn = drawn.clamp(max=1 - torch.finfo(torch.float16).eps / 2)  # it must stay below 1
        return drawn.half()

    return form


@_form_of(torch.normal)
def _normal(mean: Any, std: Any = 1.0) -> Any:
    if torch.result_type(mean, std) != torch.float16:
        return NotImplemented
    shapes = [x.shape for x in (mean, std) if isinstance(x, Tensor)]
    return torch.randn(torch.broadcast_shapes(*shapes)).half() * std + mean


@_form_of(Tensor.normal_)
def _fill_normal(input: Tensor, mean: float = 0.0, std: float = 1.0) -> Any:
    if input.dtype != torch.float16:
        return NotImplemented
    return input.copy_(torch.randn(input.shape) * std + mean)


@_form_of(Tensor.uniform_)
def _fill_uniform(input: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return input.copy_(torch.rand(input.shape) * (high - low) + low)


_FORMS |= {
    **{f: _stable(f) for f in (torch.sort, Tensor.sort, torch.argsort, Tensor.argsort)},
    **{f: _over_all_axes(f) for f in (torch.amax, Tensor.amax, torch.amin, Tensor.amin)},
    Tensor.index_reduce_: _in_place(_index_reduce),
    Tensor.scatter_: _in_place(_scatter_with_reduction),
    Tensor.cumprod_: _in_place(_cumprod),
    Tensor.index_fill_: _in_place(_index_fill),
    **{
        f: _number_first(f) for f in (torch.add, torch.sub, torch.mul, torch.div, torch.true_divide)
    },
    **{
        f: _drawn_in_float32(f)
        for f in (torch.rand, torch.rand_like, torch.randn, torch.randn_like)
    },
}
