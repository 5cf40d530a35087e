"""How a live model's own arguments and results map to the flat tensors of its signature."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ipu_bridge.errors import InputError

PLAIN_TYPES = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Tree:
    """The form of an argument or result: a tensor, a plain value, or a container of those."""

    kind: Literal["tensor", "plain", "dict", "list", "tuple"]
    value: Any = None  # a tensor's name or position, or the plain value
    children: Mapping[str | int, Tree] = field(default_factory=dict)

    def tensors(self) -> Iterator[Any]:
        if self.kind == "tensor":
            yield self.value
        for child in self.children.values():
            yield from child.tensors()

    def filled(self, tensors: Any) -> Any:
        """The value of this form, with each tensor looked up in `tensors`."""
        if self.kind in ("tensor", "plain"):
            return tensors[self.value] if self.kind == "tensor" else self.value
        items = {key: child.filled(tensors) for key, child in self.children.items()}
        if self.kind == "dict":
            return items
        return list(items.values()) if self.kind == "list" else tuple(items.values())

    def renamed(self, names: Any) -> Tree:
        value = names[self.value] if self.kind == "tensor" else self.value
        return Tree(
            self.kind, value, {k: child.renamed(names) for k, child in self.children.items()}
        )

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "value": self.value, "children": _pairs(self.children)}


@dataclass(frozen=True)
class Convention:
    """The arguments that `forward` was given, in its order, and the keys of its results."""

    arguments: Mapping[str, Tree] = field(default_factory=dict)
    results: Mapping[str, Tree] = field(default_factory=dict)

    @property
    def is_flat(self) -> bool:
        """Whether each argument is one tensor, so that the signature says everything."""
        return all(tree.kind == "tensor" for tree in self.arguments.values())

    def flattened(
        self, inputs: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A call's tensors by input name. They may also be given flat, in order or by name."""
        found: dict[str, Any] = {}
        for name, value in (*self._named(inputs, args), *kwargs.items()):
            tree = self.arguments.get(name, Tree("tensor", name))
            for own, tensor in _matched(tree, value, name):
                if own in found:
                    raise InputError(f"The input {own!r} is given twice.")
                found[own] = tensor
        return found

    def flattened_batch(self, inputs: Sequence[str], given: Any) -> Any:
        """As `flattened`, for one object: arguments by name or in order, or the only argument."""
        if self.is_flat:
            return given
        if isinstance(given, Mapping):
            if any(key in self.arguments or key in inputs for key in given):
                return self.flattened(inputs, (), given)
        elif isinstance(given, tuple | list):
            try:
                return self.flattened(inputs, given, {})
            except InputError:
                with contextlib.suppress(InputError):
                    return self.flattened(inputs, [given], {})
                raise
        first = next(iter(self.arguments.values()))
        if isinstance(given, Mapping) and first.kind != "dict":
            return given
        return self.flattened(inputs, [given], {})

    def _named(self, inputs: Sequence[str], args: Sequence[Any]) -> list[tuple[str, Any]]:
        if len(args) <= len(inputs) and all(map(_is_tensor, args)):
            return list(zip(inputs, args, strict=False))
        named, remaining = [], iter(self.arguments.items())
        for value in args:
            # An argument that is fixed, or is state, may be left out.
            for name, tree in remaining:
                if not _has_tensor(value) or any(own in inputs for own in tree.tensors()):
                    named.append((name, value))
                    break
            else:
                raise InputError(
                    f"Got {len(args)} arguments, which do not fit {list(self.arguments)}."
                )
        return named

    def with_outputs(self, names: Sequence[str], kept: Collection[str]) -> Convention:
        """With names for the results' positions, and only the keys whose outputs are `kept`."""
        named = {key: tree.renamed(names) for key, tree in self.results.items()}
        whole = {k: tree for k, tree in named.items() if all(n in kept for n in tree.tensors())}
        return Convention(self.arguments, whole)

    def hidden_keys(self, outputs: Collection[str]) -> list[str]:
        """The results' keys that are also the name of another output."""
        return [
            key
            for key, tree in self.results.items()
            if key in outputs and tree != Tree("tensor", key)
        ]

    def to_json(self) -> dict[str, Any]:
        return {"arguments": _pairs(self.arguments), "results": _pairs(self.results)}


class KeyedTuple(tuple[Any, ...]):
    """A call's results. They can also be looked up by the keys of the dict that `forward` gave."""

    by_key: dict[str, Any]

    def __getitem__(self, index: Any) -> Any:
        return self.by_key[index] if isinstance(index, str) else super().__getitem__(index)


class KeyedDict(dict[str, Any]):
    """Results by output name, which can also be looked up by the keys that `forward` gave."""

    by_key: dict[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.by_key[key]

    def get(self, key: str, default: Any = None, /) -> Any:
        return super().get(key, self.by_key.get(key, default))


def _pairs(trees: Mapping[Any, Tree]) -> list[Any]:
    """A JSON object would keep neither the order nor integer keys."""
    return [[key, tree.to_json()] for key, tree in trees.items()]


def _is_tensor(value: Any) -> bool:
    return type(value) not in PLAIN_TYPES and not isinstance(value, Mapping | list | tuple)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, Mapping) else value))
    return _is_tensor(value)


def _matched(tree: Tree, value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The tensors in a value that must have the form of `tree`."""
    if tree.kind == "tensor":
        yield tree.value, value
    elif tree.kind == "plain":
        if not _is_same(value, tree.value):
            got = repr(value) if type(value) in PLAIN_TYPES else f"a {type(value).__name__}"
            raise InputError(
                f"The argument {path!r} was fixed at {tree.value!r} when compiling; got {got}. "
                "Compile again for another value."
            )
    elif tree.kind == "dict":
        if not isinstance(value, Mapping) or not value.keys() <= tree.children.keys():
            got = str(list(value)) if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise InputError(
                f"The argument {path!r} must be a dict with {list(tree.children)}; got {got}."
            )
        for key, item in value.items():
            yield from _matched(tree.children[key], item, f"{path}.{key}")
    elif isinstance(value, list | tuple) and len(value) == len(tree.children):
        for index, item in enumerate(value):
            yield from _matched(tree.children[index], item, f"{path}.{index}")
    else:
        raise InputError(f"The argument {path!r} must be a {tree.kind} of {len(tree.children)}.")


def _is_same(given: Any, fixed: Any) -> bool:
    if type(given) not in PLAIN_TYPES or isinstance(given, bool) != isinstance(fixed, bool):
        return False
    return given == fixed or repr(given) == repr(fixed)  # the second holds for NaN
