"""Take the tensors out of nested arguments and results, and put others in their place."""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from ipu_bridge.compat.poptorch.errors import Error


class ICustomArgParser(abc.ABC):
    """Takes apart a class of the user's, so that it can be an argument or a result."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """Every tensor of the object, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """An object like the original, with the iterator's next tensors in that order."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Use this parser for a class and its subclasses. None removes the class's parser."""
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"arg_parser must inherit from ICustomArgParser; got {arg_parser!r}.")


def parser_of(value: Any) -> ICustomArgParser | None:
    inherited = (parser for kind, parser in _parsers.items() if isinstance(value, kind))
    return _parsers.get(type(value)) or next(inherited, None)


def children_of(value: Any) -> Mapping[Any, Any] | None:
    """The items of a container, by key, position or field; None if the value is no container."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def tensors_in(value: Any) -> list[torch.Tensor]:
    if parser := parser_of(value):
        return list(parser.yieldTensors(value))
    if isinstance(value, torch.Tensor):
        return [value]
    return [x for child in (children_of(value) or {}).values() for x in tensors_in(child)]


def rebuilt(structure: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """A copy of the containers, with these tensors in the order of `tensors_in`."""
    remaining = iter(tensors)
    if parser := parser_of(structure):
        return parser.reconstruct(structure, remaining)
    if isinstance(structure, torch.Tensor):
        return next(remaining)
    if (children := children_of(structure)) is None:
        return structure
    items = {key: rebuilt(child, remaining) for key, child in children.items()}
    if isinstance(structure, list | tuple):
        return getattr(structure, "_make", type(structure))(list(items.values()))
    if isinstance(structure, Mapping) and not isinstance(structure, MutableMapping):
        return items
    other = copy.copy(structure)  # a constructor may take other arguments than the items
    for key, item in items.items():
        if isinstance(other, MutableMapping):
            other[key] = item
        else:
            object.__setattr__(other, key, item)
    return other


def require_no_hidden_tensors(value: Any, role: str) -> None:
    """An object that cannot be taken apart would keep the first call's tensors for good."""
    if parser_of(value) or isinstance(value, torch.Tensor) or callable(value):
        return
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise Error(
            f"The model's {role} include a number from `item` or `tolist`. Give the tensor."
        )
    if (children := children_of(value)) is not None:
        for child in children.values():
            require_no_hidden_tensors(child, role)
    elif _holds_a_tensor(value, set()):
        raise Error(
            f"The model's {role} include a {type(value).__name__}, whose tensors cannot be taken "
            "out. Use tuples, lists, dicts or dataclasses, or poptorch.registerCustomArgParser. A "
            "model of transformers leaves out its cache with use_cache=False."
        )


def _holds_a_tensor(value: Any, seen: set[int]) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    if id(value) in seen or callable(value):
        return False
    seen.add(id(value))
    children = children_of(value) or getattr(value, "__dict__", {})
    return any(_holds_a_tensor(child, seen) for child in children.values())
