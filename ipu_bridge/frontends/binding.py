"""Bind a live model's examples to the parameters of its `forward`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_bridge.base.checks import as_shape
from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.errors import InputError, OptionError
from ipu_bridge.interface.convention import PLAIN_TYPES, Tree


class Binding:
    """One call of `forward`, with copies of its tensors under flat names such as `inputs.image`."""

    def __init__(self, arguments: Mapping[str, Any], positional: int) -> None:
        """The first `positional` arguments are passed by position, and the others by name."""
        self.examples: dict[str, Array] = {}
        self._positional = positional
        self._types: dict[str, type] = {}  # of the containers, by path
        self.arguments = {name: self._described(value, name) for name, value in arguments.items()}

    def call_with(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of `forward`, with these tensors in place of the examples."""
        items = [(n, self._rebuilt(tree, n, tensors)) for n, tree in self.arguments.items()]
        return [value for _, value in items[: self._positional]], dict(items[self._positional :])

    def _described(self, value: Any, path: str) -> Tree:
        if type(value) in PLAIN_TYPES:
            return Tree("plain", value)
        if isinstance(value, Mapping | list | tuple):
            items = dict(value if isinstance(value, Mapping) else enumerate(value))
            if not all(type(key) in (str, int) for key in items):
                raise OptionError(f"example_inputs: the keys of {path!r} must be strings or ints.")
            self._types[path] = type(value)
            children = {key: self._described(item, f"{path}.{key}") for key, item in items.items()}
            if isinstance(value, Mapping):
                return Tree("dict", None, children)
            return Tree("list" if isinstance(value, list) else "tuple", None, children)
        if path in self.examples:
            raise OptionError(f"example_inputs: two tensors would be named {path!r}. Rename a key.")
        try:
            self.examples[path] = np.array(to_iarray(value).numpy())
        except InputError as error:
            raise InputError(
                f"example_inputs: cannot use {path!r}. {str(error).rstrip('.')}. An argument is a "
                "tensor, None, a bool, number or string, or a dict, list or tuple of those."
            ) from None
        return Tree("tensor", path)

    def _rebuilt(self, tree: Tree, path: str, tensors: Mapping[str, Any]) -> Any:
        """A container keeps its class if it can, since `forward` may read items as attributes."""
        if tree.kind in ("tensor", "plain"):
            return tree.filled(tensors)
        items = {k: self._rebuilt(c, f"{path}.{k}", tensors) for k, c in tree.children.items()}
        own = self._types[path]
        if hasattr(own, "_make"):  # a named tuple
            return own._make(items.values())
        if tree.kind != "dict":
            return list(items.values()) if tree.kind == "list" else tuple(items.values())
        with contextlib.suppress(TypeError, ValueError):
            if list(rebuilt := own(items)) == list(items):
                return rebuilt
        return items


def bindings(signature: inspect.Signature, example_inputs: Any, input_shapes: Any) -> list[Binding]:
    """What the examples can mean. There is a second reading only where `**kwargs` hides names."""
    if example_inputs is None and not signature.parameters:
        example_inputs = ()
    if example_inputs is None:
        if not input_shapes or not isinstance(input_shapes, Mapping):
            raise OptionError("A live model needs example_inputs, or input_shapes by name.")
        rng = np.random.default_rng(0)
        example_inputs = {
            name: rng.random(as_shape(name, shape), np.float32)
            for name, shape in input_shapes.items()
        }
    parameters = _Parameters(signature)
    if isinstance(example_inputs, Mapping):
        return parameters.by_keys(dict(example_inputs))
    values = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    return [parameters.in_order(values)]


class _Parameters:
    def __init__(self, signature: inspect.Signature) -> None:
        every = signature.parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._positional = [p.name for p in named if p.kind != p.KEYWORD_ONLY]
        self._required = {p.name for p in named if p.default is p.empty}
        self._takes_args = any(p.kind == p.VAR_POSITIONAL for p in every)
        self._takes_kwargs = any(p.kind == p.VAR_KEYWORD for p in every)

    def in_order(self, values: Any) -> Binding:
        names = self._positional if self._takes_args else self._names
        if len(values) <= len(names):
            return self._by_name(dict(zip(names, values, strict=False)))
        names = [*names, *(f"input_{index}" for index in range(len(names), len(values)))]
        return Binding(dict(zip(names, values, strict=True)), len(values))

    def by_keys(self, given: dict[str, Any]) -> list[Binding]:
        if not all(isinstance(key, str) for key in given):
            raise OptionError("The keys of example_inputs or input_shapes must be strings.")
        unknown = [key for key in given if key not in self._names]
        if not unknown:
            return [self._by_name(given)]
        found = []
        if self._takes_kwargs and self._required <= given.keys():
            found.append(self._by_name(given))
        if self._are_own_names(list(given)):
            found.append(Binding(given, len(given)))
        if not found:
            missing = [name for name in self._names if name in self._required - given.keys()]
            fault = f"needs {missing}" if self._takes_kwargs else f"cannot take {unknown}"
            raise OptionError(
                f"The model's forward {fault}; its parameters are {self._names}. To pass a dict as "
                "one argument, give example_inputs=(the_dict,)."
            )
        return found

    def _by_name(self, given: Mapping[str, Any]) -> Binding:
        """Arguments are positional as far as possible, and by name after one that is left out."""
        order = [name for name in self._names if name in given]
        count = sum(name == own for name, own in zip(self._positional, order, strict=False))
        order += [key for key in given if key not in order]
        return Binding({name: given[name] for name in order}, count)

    def _are_own_names(self, keys: list[str]) -> bool:
        """Whether the keys can be the user's own names for the first parameters."""
        if len(keys) > len(self._positional) and not self._takes_args:
            return False
        if not any(key in self._names for key in keys):
            return True
        # Beside a real name, a stray key must not land in an optional parameter.
        return len(keys) <= len(self._positional) and all(
            key == name or (key not in self._names and name in self._required)
            for key, name in zip(keys, self._positional, strict=False)
        )
