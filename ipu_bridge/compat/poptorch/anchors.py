"""The tensors of a step that `Options.anchorTensor` can ask for, under PopART's names."""

from __future__ import annotations

from collections.abc import Collection

from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.compat.poptorch.options import Options

GRADIENT = "Gradient___"
UPDATED = "UpdatedVar___"
LOSS = "loss"


def input_name(index: int) -> str:
    return f"input/{index}" if index else "input"


def tensor_names(inputs: int, trained: Collection[str]) -> list[str]:
    names = [input_name(index) for index in range(inputs)]
    if trained:
        names += [LOSS, *(kind + name for kind in (GRADIENT, UPDATED) for name in trained)]
    return names


def anchored_gradients(options: Options) -> list[str]:
    """The weights whose gradients are asked for."""
    names = dict.fromkeys(anchor[0] for anchor in options.anchored_tensors.values())
    return [name.removeprefix(GRADIENT) for name in names if name.startswith(GRADIENT)]


def require_known(options: Options, names: Collection[str]) -> None:
    for name, *_ in options.anchored_tensors.values():
        if name not in names:
            raise Error(
                f"anchorTensor: cannot give {name!r}. Anchor an input, the loss, or a trained "
                f"weight's {GRADIENT} or {UPDATED} tensor, and return other tensors from forward."
            )
