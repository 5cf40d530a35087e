"""Run a live model as its framework would, see what it changes, and leave it as it was."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.errors import CompileError, Problem
from ipu_bridge.frontends.attributes import Attributes, joined
from ipu_bridge.frontends.binding import Binding
from ipu_bridge.interface.convention import PLAIN_TYPES, Tree

FAILS = "its forward fails on the example inputs"
CHECK_THE_INPUTS = "Check the inputs: input_shapes means float32, and example_inputs any dtype."
Slot = tuple[dict[str, Any], str]  # a table of buffers or parameters, and a name in it


@dataclass(frozen=True)
class Run:
    """What one call gave and did."""

    results: list[Array]
    keys: dict[str, Tree]  # of the dicts among the results, with positions in `results`
    written: dict[str, Array]  # the new values of the buffers that kept their shape and dtype
    changed: list[str]  # the other attributes that it set


class Eager(abc.ABC):
    """A Paddle layer or a torch module. Both keep their tensors in `_buffers` and `_parameters`."""

    kind: str  # what the framework calls a model

    def __init__(self, model: Any) -> None:
        self.model, self.label = model, type(model).__name__

    @abc.abstractmethod
    def parts(self) -> list[tuple[str, Any]]:
        """The model and all models in it, by path."""

    @abc.abstractmethod
    def tensor(self, array: Array) -> Any:
        """A copy of the array as the framework's tensor."""

    @abc.abstractmethod
    def flattened(self, results: Any) -> list[Any]:
        """The tensors among the results, in the order of the capture's outputs."""

    @abc.abstractmethod
    def _keys_in_order(self, results: Mapping[Any, Any]) -> list[Any]: ...

    @abc.abstractmethod
    def _version(self, tensor: Any) -> int | None:
        """A count of the writes to a tensor, or None if it has no dense data."""

    @abc.abstractmethod
    def _overwrite(self, tensor: Any, data: Array) -> None: ...

    @abc.abstractmethod
    def running(self) -> contextlib.AbstractContextManager[None]:
        """The modes for a run. What the user's code raises in it becomes a `CompileError`."""

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)

    def refusal(self, cause: str, way_out: str) -> CompileError:
        return CompileError([Problem(self.label, self.kind, cause, way_out)])

    def slots(self, with_parameters: bool = True) -> dict[str, Slot]:
        """Where each buffer and parameter is held, by its key in `state_dict`."""
        return {
            joined(path, name): (table, name)
            for path, part in self.parts()
            for table in (part._buffers, part._parameters if with_parameters else {})
            for name, tensor in table.items()
            if tensor is not None and self._version(tensor) is not None
        }

    def value_of(self, key: str) -> Array:
        table, name = self.slots()[key]
        return as_array(table[name])

    def run(
        self,
        binding: Binding,
        examples: Mapping[str, Array],
        state: Collection[str] | None = (),
        calls: int = 1,
    ) -> Run:
        """The last of `calls` calls. `state` has the keys of the buffers that are known to change.

        They are set to their examples before each call. With None, nothing is known yet, so the
        parameters are watched too.
        """
        with self.running(), self.restored(state) as changes:
            for _ in range(calls):
                slots = self.slots()
                for key in state or ():
                    table, name = slots[key]
                    self._overwrite(table[name], examples[key])
                tensors = {name: self.tensor(examples[name]) for name in binding.examples}
                versions = {name: self._version(x) for name, x in tensors.items()}
                args, kwargs = binding.call_with(tensors)
                returned = self._call(args, kwargs)
            results = list(map(as_array, self.flattened(returned)))
            for name, tensor in tensors.items():
                if self._version(tensor) != versions[name] or not _holds(tensor, examples[name]):
                    raise self.refusal(
                        f"its forward writes to the input {name!r}, and a compiled model cannot "
                        "change its caller's tensor",
                        "Write to a clone of it, and return that if it is needed.",
                    )
            if not results:
                raise self.refusal(
                    "its forward returns no tensor", "Return tensors, or lists or dicts of them."
                )
            return Run(results, self._keys(returned), *changes())

    @contextlib.contextmanager
    def restored(
        self, state: Collection[str] | None = ()
    ) -> Iterator[Callable[[], tuple[dict[str, Array], list[str]]]]:
        """Undo what happens to attributes and buffers. It gives a function that tells what did."""
        buffers, slots = self.slots(with_parameters=False), self.slots()
        saved = {
            key: (table[name], self._version(table[name]), as_array(table[name]))
            for key, (table, name) in slots.items()
            if state is None or key in state or key in buffers
        }
        attributes = Attributes(self.parts())

        def changes() -> tuple[dict[str, Array], list[str]]:
            now, written = self.slots(), {}
            for key, (old, version, data) in saved.items():
                new = now[key][0][now[key][1]] if key in now else None
                if new is old and self._version(old) == version and _holds(old, data):
                    continue
                after = None if new is None else as_array(new)
                if after is not None and (after.shape, after.dtype) == (data.shape, data.dtype):
                    written[key] = after
            return written, [key for key in attributes.changed() if key not in written]

        try:
            yield changes
        finally:
            attributes.restore()
            for tensor, _, data in saved.values():
                if not _holds(tensor, data):
                    self._overwrite(tensor, data)

    def _keys(self, returned: Any) -> dict[str, Tree]:
        """The string keys of the outermost dicts, but for any that two of them share."""
        positions = itertools.count()

        def described(value: Any) -> Tree:
            if isinstance(value, Mapping) and self.flattened(value):
                keys = self._keys_in_order(value)
                children = {key: described(value[key]) for key in keys}
                return Tree(
                    "dict", None, {k: c for k, c in children.items() if type(k) in (str, int)}
                )
            if isinstance(value, list | tuple):
                items: dict[str | int, Tree] = dict(enumerate(map(described, value)))
                return Tree("list" if isinstance(value, list) else "tuple", None, items)
            inner = [Tree("tensor", next(positions)) for _ in self.flattened(value)]
            if len(inner) == 1:
                return inner[0]
            if inner:  # an object that only the framework can take apart
                return Tree("tuple", None, dict(enumerate(inner)))
            return Tree("plain", value if type(value) in PLAIN_TYPES else None)

        def outermost(tree: Tree) -> Iterator[tuple[str | int, Tree]]:
            if tree.kind == "dict":
                yield from tree.children.items()
            else:
                for child in tree.children.values():
                    yield from outermost(child)

        found = list(outermost(described(returned)))
        keys = [key for key, _ in found]
        return {
            key: tree
            for key, tree in found
            if isinstance(key, str) and keys.count(key) == 1 and list(tree.tensors())
        }


def as_array(tensor: Any) -> Array:
    return np.array(to_iarray(tensor).numpy())


def _holds(tensor: Any, data: Array) -> bool:
    now = to_iarray(tensor).numpy()
    if (now.shape, now.dtype) != (data.shape, data.dtype):
        return False
    return np.array_equal(now.ravel().view(np.uint8), data.ravel().view(np.uint8))
