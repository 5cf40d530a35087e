"""PopTorch lets a layer's weights be of another float type than its input, which torch refuses."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

_LAYERS = {
    functional.linear,
    *(getattr(torch, f"{name}{rank}d") for name in ("conv", "conv_transpose") for rank in "123"),
}
_NORMS = {
    functional.batch_norm,
    functional.group_norm,
    functional.instance_norm,
    functional.layer_norm,
}


class WeightsAsInputs(TorchFunctionMode):  # type: ignore[misc]
    """Casts the weights of linear layers and convolutions to their input's type.

    A normalization with float32 weights computes in float32, and gives its input's type.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _LAYERS and args and args[0].is_floating_point():
            wanted = args[0].dtype
            args, kwargs = _pytree.tree_map_only(
                torch.Tensor, lambda x: x if x.dtype == wanted else x.to(wanted), (args, kwargs)
            )
        elif function in _NORMS and args and args[0].dtype == torch.float16:
            leaves = _pytree.tree_leaves((args, kwargs))
            if any(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in leaves):
                return function(args[0].float(), *args[1:], **kwargs).half()
        return function(*args, **kwargs)
