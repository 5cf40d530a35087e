"""Follow the writes to a layer's buffers while Paddle traces it."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import paddle
from paddle.jit.dy2static.convert_operators import convert_load

from ipu_bridge.frontends.eager import Slot

# What an in-place method leaves in its tensor, where no method without the underscore says so.
_NEW_VALUES: dict[str, Callable[..., Any]] = {
    "zero_": paddle.zeros_like,
    "fill_": paddle.full_like,
    "copy_": lambda _, other, *args, **kwargs: other,
    "set_value": lambda _, value: value,
}
# The operand that each writing operator overwrites.
_TARGETS = {
    "pd_op.assign_out_": 1,
    "pd_op.set_value_": 0,
    "pd_op.set_value_with_tensor_": 0,
    "pd_op.index_put_": 0,
}
# Paddle's warning that it traces an in-place method as one that only returns its result.
_NOT_IN_PLACE = r"In static graph mode, (\w+)_\(\) is the same as"


@contextlib.contextmanager
def held_in(slots: Sequence[Slot], values: Sequence[Any]) -> Iterator[list[Any]]:
    """Let traced values stand for the first buffers. The yielded list gets their last values.

    The export drops a write to a tensor, so each write to these makes a new value instead.
    """
    originals = [table[name] for table, name in slots]
    updates: list[Any] = []
    with contextlib.ExitStack() as stack:
        for holder, name, replacement in _replacements(slots) if slots else ():
            stack.enter_context(mock.patch.object(holder, name, replacement, create=True))
        try:
            for (table, name), value in zip(slots, values, strict=False):
                table[name] = paddle.assign(value)
            yield updates
            updates += (convert_load(table[name]) for table, name in slots[: len(values)])
        finally:
            for (table, name), original in zip(slots, originals, strict=True):
                table[name] = original


def _replacements(slots: Sequence[Slot]) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Paddle's ways to write to a tensor. They act as ever on all but the values in `slots`."""
    # It is private, so a Paddle that keeps it elsewhere must fail only for layers that need it.
    from paddle.jit.dy2static.parameter_recorder import _global_inplace_map

    value_type, set_attribute = paddle.pir.Value, paddle.nn.Layer.__setattr__

    def is_held(x: Any) -> bool:
        held = (convert_load(table[name]) for table, name in slots)
        return any(isinstance(value, value_type) and value.is_same(x) for value in held)

    def writer(original: Any, new_value: Callable[..., Any], target: int = 0) -> Callable[..., Any]:
        def write(*args: Any, **kwargs: Any) -> Any:
            old = convert_load(args[target])
            if not is_held(old):
                return (original or _no_such_method)(*args, **kwargs)
            new = paddle.assign(new_value(*args, **kwargs))
            _global_inplace_map.add(paddle.static.default_main_program(), old, new)
            return new

        return paddle.jit.not_to_static(write)

    def assign_attribute(layer: Any, name: str, value: Any) -> None:
        buffers = vars(layer).get("_buffers")
        if isinstance(value, value_type) and any(t is buffers and n == name for t, n in slots):
            vars(layer)["_buffers"][name] = paddle.assign(value)
        else:
            set_attribute(layer, name, value)

    twins = {
        f"{name}_": getattr(value_type, name)
        for name in dir(value_type)
        if not name.startswith("_") and hasattr(paddle.Tensor, f"{name}_")
    }
    for name, new_value in (twins | _NEW_VALUES).items():
        yield value_type, name, writer(getattr(value_type, name, None), new_value)
    yield paddle._C_ops, "assign_out_", writer(paddle._C_ops.assign_out_, lambda new, _: new, 1)
    yield paddle.nn.Layer, "__setattr__", assign_attribute


def _no_such_method(*args: Any, **kwargs: Any) -> None:
    raise AttributeError("Paddle cannot trace this in-place method")


def overwritten_tensors(block: Any) -> Iterator[str]:
    """Paddle's names of the stored tensors that a traced block writes to, in any branch."""
    for operation in block.ops:
        if operation.name() in _TARGETS:
            source = operation.operand_source(_TARGETS[operation.name()]).get_defining_op()
            if source is not None and source.name() == "builtin.parameter":
                yield source.attrs()["parameter_name"]
        for inner in operation.blocks():
            yield from overwritten_tensors(inner)


def unused_in_branches(block: Any, is_branch: bool = False) -> Iterator[str]:
    """The operators in a traced block's branches and loops whose results nothing reads."""
    for operation in block.ops:
        if is_branch and all(result.use_empty() for result in operation.results()):
            yield operation.name().removeprefix("pd_op.")
        for inner in operation.blocks():
            yield from unused_in_branches(inner, is_branch=True)


@contextlib.contextmanager
def noting_methods_not_in_place() -> Iterator[set[str]]:
    """Afterwards the yielded set has `add` if `add_` was traced as `add`, and so on."""
    names: set[str] = set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NOT_IN_PLACE)
        yield names
    matches = (re.match(_NOT_IN_PLACE, str(warning.message)) for warning in caught)
    names.update(match[1] for match in matches if match)
