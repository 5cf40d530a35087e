"""Watch a module's forward in training: what it does to its buffers, and to its gradients."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from ipu_bridge.frontends.torch.training_forms import cumulative_norms, has_gradient


class Fault(NamedTuple):
    """Something that would make the module train otherwise than in torch."""

    cause: str
    way_out: str


_REMOVE_THE_HOOK = "Remove the hook. To clip gradients, give the Trainer max_grad_norm."
_ONE_BACKWARD = "Only the loss is differentiated, once, after forward."
_REFUSED = {
    Tensor.register_hook: _REMOVE_THE_HOOK,
    Tensor.detach_: "Use detach().",
    Tensor.backward: _ONE_BACKWARD,
    torch.autograd.backward: _ONE_BACKWARD,
    torch.autograd.grad: _ONE_BACKWARD,
}
# Their training is known only where they are called through `torch.nn.functional`.
_LAYERS = {"batch_norm", "native_batch_norm", "instance_norm", "embedding"}
_ABOUT_THE_SHAPE = {"dim", "size", "numel", "__len__"}


class Watch(TorchFunctionMode):  # type: ignore[misc]
    """Sees every call of torch in one forward."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.faults: list[Fault] = []
        self._buffers = dict(module.named_buffers())
        self._keys = {id(tensor): key for key, tensor in self._buffers.items()}
        self._uses: dict[str, set[str]] = collections.defaultdict(set)
        self._pairs: list[tuple[str, str]] = []  # the running mean and variance of each BatchNorm
        self._cumulative = {id(norm.running_mean) for norm in cumulative_norms(module)}
        self._tracked: dict[int, Tensor] = {}  # by storage; holding it keeps its address unique

    def statistics(self) -> set[str]:
        """The buffers that only BatchNorms in training use, at a fixed momentum."""
        alone = (pair for pair in self._pairs if all(self._uses[k] == {"statistic"} for k in pair))
        return {key for pair in alone for key in pair}

    def counters(self) -> set[str]:
        """The integer buffers that are only ever increased by a fixed number."""
        return {key for key, uses in self._uses.items() if uses == {"count"}}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in the branches of `torch.cond`
            return func(*args, **kwargs)
        tensors = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self.faults += _call_faults(func, args, kwargs)
        self._tracked.update((_storage(x), x) for x in tensors if x.requires_grad)
        shared = [(x, x._version) for x in tensors if _storage(x) in self._tracked]
        result = func(*args, **kwargs)
        for x, version in shared:
            if x._version != version and not (x.requires_grad and torch.is_grad_enabled()):
                cause = (
                    f"its forward calls {_name(func)} under no_grad, or through detach or .data, "
                    "to overwrite a tensor that has a gradient"
                )
                self.faults.append(Fault(cause, "Assign the result to a new name."))
        self._note_uses(func, args, kwargs, tensors, result)
        return result

    def _note_uses(
        self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Any
    ) -> None:
        keys = [self._keys[id(x)] for x in tensors if id(x) in self._keys]
        is_attribute = _name(func) == "__get__" and not isinstance(result, Tensor)
        if not keys or is_attribute or _name(func) in _ABOUT_THE_SHAPE:
            return
        uses = dict.fromkeys(keys, "other")
        if func is Tensor.add_ and len(tensors) == 1 and not tensors[0].is_floating_point():
            uses[keys[0]] = "count"
        elif func is functional.batch_norm:
            given = _arguments(func, args, kwargs)
            mean, variance = id(given["running_mean"]), id(given["running_var"])
            is_plain = given["training"] and mean not in self._cumulative
            if is_plain and mean in self._keys and variance in self._keys:
                self._pairs.append((self._keys[mean], self._keys[variance]))
                uses |= dict.fromkeys(self._pairs[-1], "statistic")
        for key, use in uses.items():
            self._uses[key].add(use)


def _name(func: Any) -> str:
    """Without the overload that one of `torch.ops` has."""
    return str(getattr(func, "__name__", func)).partition(".")[0]


def _storage(x: Tensor) -> int:
    """The same for a tensor and its views. One without dense data has only itself."""
    return id(x.untyped_storage() if x.layout == torch.strided else x)


def _arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _call_faults(func: Any, args: Any, kwargs: Any) -> Iterator[Fault]:
    name = _name(func)
    if func in _REFUSED and any(map(has_gradient, _pytree.tree_leaves(args))):
        yield Fault(f"its forward calls {name}, which changes gradients", _REFUSED[func])
    elif func in (functional.embedding, functional.embedding_bag):
        given = _arguments(func, args, kwargs)
        for option in ("max_norm", "scale_grad_by_freq"):
            if given[option]:
                yield Fault(f"an embedding has {option}, which is not trained", "Leave it unset.")
    elif name in _LAYERS and func is not getattr(functional, name, None):
        yield Fault(f"its forward calls torch's own {name}", "Call it from torch.nn.functional.")


def module_faults(module: Any) -> Iterator[Fault]:
    for path, part in module.named_modules():
        if hasattr(part, "_orig_mod") or part._compiled_call_impl is not None:
            cause = f"{path or 'the module'} went through torch.compile"
            yield Fault(cause, "Give the module as it was before, since the trainer compiles it.")
        if isinstance(part, torch.nn.LSTM) and part.proj_size:
            yield Fault(
                f"{path or 'the LSTM'} has a proj_size", "Use LSTMCell and Linear in a loop."
            )
        if any(map(any, (*part._get_backward_hooks(), part._get_backward_pre_hooks()))):
            yield Fault(f"{path or 'the module'} has a backward hook", _REMOVE_THE_HOOK)
    for name, weight in module.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            yield Fault(f"the parameter {name!r} has a gradient hook", _REMOVE_THE_HOOK)


def backward_faults(results: list[Tensor]) -> Iterator[Fault]:
    """The functions on the way back from the results that have a backward in Python."""
    pending, seen = [x.grad_fn for x in results], {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
        if not isinstance(node, torch.autograd.function.BackwardCFunction):
            continue
        name = type(node).__name__.removesuffix("Backward")
        if name == "CheckpointFunction":
            cause = "it uses torch.utils.checkpoint with use_reentrant=True"
            yield Fault(cause, "Set use_reentrant=False, or use recompute=True instead.")
        elif node._forward_cls.__module__.startswith("torch._higher_order_ops"):
            cause = "a gradient passes through torch.cond or another of torch's control operators"
            yield Fault(cause, "Use torch.where, or a loop in Python.")
        # A custom operator is trained as its translation.
        elif not name.startswith("GeneratedBackwardFor"):
            yield Fault(
                f"{name} is an autograd.Function, whose own backward torch does not export",
                "Write it with plain operations. For a straight-through gradient, use "
                "x + (f(x) - x).detach().",
            )
