"""The blocks that a model is divided into, so that a strategy can place them on IPUs."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ipu_bridge.compat.poptorch.errors import Error
from ipu_bridge.compat.poptorch.tracing import current_trace


class Block(torch.nn.Module):  # type: ignore[misc]
    """A context whose operations belong to one block. Those after it stay there until the next."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Number the following blocks that have no `user_id` from "0"."""
        if trace := current_trace():
            trace.next_block_id = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Put the operations from here on in this block."""
        if trace := current_trace():
            trace.start_block(user_id, ipu_id)

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        """A block ends only where the next begins."""


class _BlockStarter:
    """A forward pre-hook that starts a block. It is copied and saved with its module."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, module: torch.nn.Module, inputs: Any) -> None:
        if trace := current_trace():
            if self._user_id is None and self not in trace.automatic_ids:
                trace.automatic_ids[self] = trace.new_block_id()
            trace.start_block(trace.automatic_ids.get(self, self._user_id), self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _FunctionBlock(Block):
    """A plain function as a module, so that it can start a block."""

    def __init__(
        self, function: Callable[..., Any], user_id: str | None, ipu_id: int | None
    ) -> None:
        super().__init__(user_id, ipu_id)
        self._function = function
        self.register_forward_pre_hook(_BlockStarter(user_id, ipu_id))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def BeginBlock(
    layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Make every call of the module start a block. The module is changed, and returned."""
    if not isinstance(layer_to_call, torch.nn.Module):
        if not callable(layer_to_call):
            raise Error(f"BeginBlock takes a module or a function; got {layer_to_call!r}.")
        return _FunctionBlock(layer_to_call, user_id, ipu_id)
    if _starters(layer_to_call):
        raise Error("The module has already been assigned to a block; removeBlocks undoes that.")
    layer_to_call.register_forward_pre_hook(_BlockStarter(user_id, ipu_id))
    return layer_to_call


def BlockFunction(
    user_id: str | None = None, ipu_id: int | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that makes every call of the function start a block."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            Block.start(user_id, ipu_id)
            return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    """Undo `BeginBlock` for the module and everything in it."""
    for part in module.modules():
        for key in _starters(part):
            del part._forward_pre_hooks[key]


def module_repr(m: torch.nn.Module) -> str:
    """The module as torch prints it, with the blocks that its parts begin."""
    starts = "".join(f"{starter!r} " for starter in _starters(m).values())
    if not any(_starters(part) for child in m.children() for part in child.modules()):
        return f"{starts}{m!r}"
    lines = m.extra_repr().splitlines()
    lines += [f"({name}): {module_repr(part)}" for name, part in m.named_children()]
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{starts}{m._get_name()}(\n{body}\n)"


def _starters(module: torch.nn.Module) -> dict[int, _BlockStarter]:
    hooks = module._forward_pre_hooks
    return {key: hook for key, hook in hooks.items() if isinstance(hook, _BlockStarter)}
