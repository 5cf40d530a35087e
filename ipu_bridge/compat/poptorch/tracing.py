"""What a model's forward declares while it is traced: its losses, blocks and checkpoints."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from ipu_bridge.base.dtypes import Array
from ipu_bridge.compat.poptorch.errors import Error, Misuse
from ipu_bridge.frontends.torch.scopes import named_scope

# The functions that PopTorch takes for losses. Others, such as `huber_loss`, are plain arithmetic
# there; here they are the loss only of a model that has no other.
_LOSS_NAMES = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "ctc_loss",
    "hinge_embedding_loss",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
)
_FALLBACK_NAMES = (
    "gaussian_nll_loss",
    "huber_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "triplet_margin_with_distance_loss",
)
_LOSSES = frozenset(
    getattr(owner, name)
    for owner in (functional, torch)
    for name in _LOSS_NAMES
    if hasattr(owner, name)
)
_FALLBACKS = frozenset(getattr(functional, name) for name in _FALLBACK_NAMES)


@dataclass(eq=False)
class Loss:
    """One call of a loss function."""

    value: torch.Tensor
    parts: frozenset[Loss]  # the earlier losses that it was computed from
    is_fallback: bool = False


@dataclass
class BlockStart:
    """A place where forward enters a block."""

    user_id: Hashable
    ipu_id: int | None
    scope: str  # the name of the nodes from here to the next start
    computes: bool = False  # whether any tensor was made there


@dataclass(frozen=True)
class Printed:
    """A tensor that the host is to print after each call."""

    tensor: torch.Tensor
    text_of: Callable[[Array], str]
    wants_gradient: bool


class Trace:
    """The record of one call of a model's forward."""

    def __init__(self) -> None:
        self.losses: list[Loss] = []
        self.checkpoints: list[torch.Tensor] = []
        self.blocks: list[BlockStart] = []
        self.layers: list[torch.nn.Module] = []  # every module, in the order of the calls
        self.printed: list[Printed] = []
        self.computes_before_blocks = False
        self.next_block_id = 0
        self.automatic_ids: dict[object, str] = {}  # of the layers that begin a block without one
        self.has_branches = False
        self.is_in_multi_conv = False
        self._scope = contextlib.ExitStack()
        self._losses_behind = WeakIdKeyDictionary()

    def final_loss(self, outputs: Any = None) -> torch.Tensor:
        """The scalar to minimize: the sum of the one loss that no other loss is computed from.

        If there are several, those that the model's `outputs` do not depend on are left out.
        """
        if self.has_branches:
            raise Error(
                "poptorch.cond() is only supported in inference. To train, compute both results "
                "and choose with torch.where."
            )
        losses = [loss for loss in self.losses if not loss.is_fallback] or self.losses
        if not losses:
            raise Error(
                "Couldn't find a loss in graph. Call one of torch's loss functions in forward, or "
                "pass your own loss through poptorch.identity_loss."
            )
        returned = self._behind(outputs)
        losses = [loss for loss in losses if loss in returned] or losses
        finals = [loss for loss in losses if not any(loss in other.parts for other in losses)]
        if len(finals) > 1:
            raise Error(
                f"Multiple independent losses found in graph: training needs one, and forward has "
                f"{len(finals)}. Combine them, and pass the result through poptorch.identity_loss."
            )
        value = finals[0].value
        return value.sum() if value.ndim else value

    def new_block_id(self) -> str:
        self.next_block_id += 1
        return str(self.next_block_id - 1)

    def start_block(self, user_id: Hashable, ipu_id: int | None) -> None:
        user_id = user_id or self.new_block_id()
        scope = f"block {user_id}, start {len(self.blocks)}"
        self.blocks.append(BlockStart(user_id, ipu_id, scope))
        self._scope.close()
        self._scope.enter_context(named_scope(scope))

    def _add_loss(self, value: torch.Tensor, is_fallback: bool = False) -> None:
        # The copy is safe from what forward does to its loss in place.
        loss = Loss(value.clone(), self._behind(value), is_fallback)
        self.losses.append(loss)
        self._pass_on(frozenset([loss]), value)

    def _behind(self, values: Any) -> frozenset[Loss]:
        """The losses that any tensor among these values is, or was computed from."""
        return frozenset().union(*(self._losses_behind.get(x, ()) for x in _tensors(values)))

    def _pass_on(self, losses: frozenset[Loss], values: Any) -> None:
        for tensor in _tensors(values):
            self._losses_behind[tensor] = losses | self._losses_behind.get(tensor, frozenset())

    def _add_layer(self, layer: torch.nn.Module, _inputs: Any) -> None:
        if current_trace() is self:  # the hook also sees the modules of other threads
            self.layers.append(layer)

    def _note_computation(self) -> None:
        if self.blocks:
            self.blocks[-1].computes = True
        else:
            self.computes_before_blocks = True


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Notes what forward computes, and follows the results of torch's loss functions."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, kwargs = self._trace, kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, (torch.Tensor, tuple)) and _tensors(result):
            trace._note_computation()
        if trace.losses and (losses := trace._behind((args, kwargs))):
            written = args[0] if function is torch.Tensor.__setitem__ else result
            trace._pass_on(losses, written)
            if args and written is args[0] and isinstance(written, torch.Tensor):
                trace._pass_on(losses, written._base)  # a write to a view reaches its base
        if function in _LOSSES or function in _FALLBACKS:
            trace._add_loss(result, is_fallback=function in _FALLBACKS)
        return result


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current_trace() -> Trace | None:
    return _current.get()


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    """Put this around one call of the user's model, whether it runs eagerly or is exported."""
    trace = Trace()
    token = _current.set(trace)
    hook = torch.nn.modules.module.register_module_forward_pre_hook(trace._add_layer)
    try:
        with _Recorder(trace), trace._scope:
            yield trace
    finally:
        hook.remove()
        _current.reset(token)


def isRunningOnIpu() -> bool:
    """Whether forward was called by a wrapped model, and not by plain torch."""
    return current_trace() is not None


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark `x` as a loss, after reducing it by "sum", "mean" or "none".

    Training minimizes the one loss that no other is computed from; if it is no scalar, its sum.
    """
    reductions = {"sum": torch.sum, "mean": torch.mean, "none": torch.clone}
    if reduction not in reductions:
        raise Misuse(f'reduction must be "sum", "mean" or "none"; got {reduction!r}.')
    loss = reductions[reduction](x)
    if trace := current_trace():
        trace._add_loss(loss)
    return loss


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
