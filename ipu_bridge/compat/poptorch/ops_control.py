"""PopTorch's loops, branches, and slices at a position that is known only at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from ipu_bridge.compat.poptorch.errors import BadValue, Error
from ipu_bridge.compat.poptorch.ops import require_tensor
from ipu_bridge.compat.poptorch.tracing import current_trace

Body = Callable[..., Any]


def for_loop(count: int, body: Body, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Call `body` `count` times, first on copies of the inputs and then on its own results.

    The loop is unrolled, so the graph grows with `count`.
    """
    if not isinstance(inputs, list):
        raise BadValue("for_loop takes its inputs as a list of tensors. (Object is not list)")
    for index, value in enumerate(inputs):
        if not isinstance(value, torch.Tensor):
            raise BadValue(
                "for_loop carries only tensors. "
                f"(Object contained in list at index {index} is not torch.tensor)"
            )
    carried = _copies(inputs)
    for _ in range(count):
        carried = _copies(_as_list(body(*carried)))
        if len(carried) != len(inputs):
            raise Error(f"for_loop's body takes {len(inputs)} tensors but returns {len(carried)}.")
    return carried


def cond(
    condition: torch.Tensor,
    then_body: Body,
    then_inps: list[torch.Tensor],
    else_body: Body,
    else_inps: list[torch.Tensor],
) -> list[torch.Tensor]:
    """The results of `then_body` if the condition holds, and otherwise those of `else_body`.

    The device computes both and keeps one, so each must be able to run on any input.
    """
    if not isinstance(then_inps, list) or not isinstance(else_inps, list):
        raise BadValue("cond takes each body's inputs as a list. (Object is not list)")
    trace = current_trace()
    if trace is None:
        return _as_list(then_body(*then_inps) if condition else else_body(*else_inps))
    require_tensor("cond", "condition", condition)
    if condition.numel() != 1:
        raise Error(f"cond's condition must have one element; it has {condition.numel()}.")
    trace.has_branches = True
    holds = condition.reshape(()).to(torch.bool)
    if_true, if_false = _branch(then_body, then_inps), _branch(else_body, else_inps)
    kinds = [[(tuple(x.shape), x.dtype) for x in results] for results in (if_true, if_false)]
    if kinds[0] != kinds[1]:
        raise Error(f"cond's bodies must return tensors alike; got {kinds[0]} and {kinds[1]}.")
    return [torch.where(holds, a, b) for a, b in zip(if_true, if_false, strict=True)]


def dynamic_slice(
    tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int
) -> torch.Tensor:
    """Every `step`th of the `size` elements from `start` on. Positions wrap around the axis."""
    require_tensor("dynamic_slice", "tensor", tensor)
    return tensor.index_select(dim, _positions("dynamic_slice", tensor, dim, start, size, step))


def dynamic_update(
    input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int
) -> torch.Tensor:
    """A copy of `input` with `src` at `start`. Positions wrap around the axis."""
    require_tensor("dynamic_update", "input", input)
    require_tensor("dynamic_update", "src", src)
    if input.ndim != src.ndim:
        raise Error(
            f"input and src tensors must have same dimensionality. ({input.ndim}) vs ({src.ndim})"
        )
    if input.dtype != src.dtype:
        raise Error(f"input and src tensor must have same dtype. ({input.dtype} vs {src.dtype})")
    positions = _positions("dynamic_update", input, dim, start, size, 1)
    wanted = input.narrow(dim, 0, size).shape
    if src.shape != wanted:
        raise Error(f"dynamic_update needs a src of shape {list(wanted)}; got {list(src.shape)}.")
    return input.index_copy(dim, positions, src)


def _positions(
    function: str, tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int
) -> torch.Tensor:
    require_tensor(function, "start", start)
    for name, value in {"Dimension": dim, "Size": size, "Step": step}.items():
        if not isinstance(value, int):
            raise Error(f"{name} must be an integer in {function}; got {value!r}.")
    if size == 0:
        raise Error(f"The start and end of a slice must be different. {function} got size 0.")
    if size < 0:
        raise Error(
            "Taking a slice of a tensor with the end less than the start is not supported. "
            f"{function} got size {size}."
        )
    length = tensor.shape[dim]
    if size > length or step < 1 or start.numel() != 1:
        raise Error(
            f"{function} needs one start, a size of at most {length} and a positive step; got "
            f"{start.numel()} starts, size {size} and step {step}."
        )
    return (start.reshape(1).long() + torch.arange(0, size, step)) % length


class _OuterTensors(TorchFunctionMode):  # type: ignore[misc]
    """Notes the tensors that a function uses but did not make, with their versions."""

    def __init__(self, own: list[torch.Tensor]) -> None:
        super().__init__()
        self.versions: list[tuple[torch.Tensor, int]] = []
        self._known = WeakIdKeyDictionary(dict.fromkeys(own))

    def __torch_function__(
        self, function: Body, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        used = self._new_among((args, kwargs))
        self.versions += [(x, x._version) for x in used if not x.is_inference()]
        result = function(*args, **(kwargs or {}))
        self._new_among(result)
        return result

    def _new_among(self, values: Any) -> list[torch.Tensor]:
        leaves = _pytree.tree_leaves(values)
        new = [x for x in leaves if isinstance(x, torch.Tensor) and x not in self._known]
        for tensor in new:
            self._known[tensor] = None
        return new


def _branch(body: Body, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Both bodies run, so a write to a tensor outside one would ignore the condition."""
    copies = _copies(inputs)
    with _OuterTensors(copies) as outer:
        results = _as_list(body(*copies))
    if any(tensor._version != version for tensor, version in outer.versions):
        raise Error(
            "A body of cond changes a tensor from outside it in place. Pass that tensor as an "
            "input, and return its new value."
        )
    return results


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone() for tensor in tensors]


def _as_list(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, (list, tuple)) else [results]
