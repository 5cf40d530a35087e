"""The weights that a user's module shares with a device, which come back when they are used."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import to_iarray


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. One that is tied to others has the first of its names."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def read_weights(model: torch.nn.Module) -> dict[str, Array]:
    """Copies of the parameters and buffers."""
    return {n: np.array(to_iarray(x.detach()).numpy()) for n, x in weights_of(model).items()}


def write_weights(tensors: Mapping[str, torch.Tensor], values: Mapping[str, Array]) -> None:
    with torch.no_grad():
        for name in tensors.keys() & values.keys():
            tensors[name].copy_(torch.from_numpy(np.array(values[name])))


def differing(old: Mapping[str, Array], new: Mapping[str, Array]) -> set[str]:
    return {name for name in old if not np.array_equal(old[name], new[name], equal_nan=True)}


class Owner(Protocol):
    def copyWeightsToHostIfNeeded(self) -> bool: ...

    def destroy(self) -> None: ...


class Sharing:
    """Ties a module to the executor that trains it, and counts how often its weights came back.

    After a step the trained tensors are stale, and have a class whose every use asks the executor
    for their values. They then get their own class again, so torch meets only plain tensors.
    """

    _by_module = WeakIdKeyDictionary()

    def __init__(self) -> None:
        self.version = 0
        self._owner: weakref.ref[Owner] | None = None  # the module must not keep a device in use
        self._stale: dict[str, torch.Tensor] = {}
        self._stale_classes: dict[type, type] = {}
        self._module_class: type | None = None

    @classmethod
    def of(cls, model: torch.nn.Module) -> Sharing:
        if model not in cls._by_module:
            cls._by_module[model] = cls()
        return cls._by_module[model]

    @property
    def owner(self) -> Owner | None:
        return None if self._owner is None else self._owner()

    @property
    def is_stale(self) -> bool:
        return bool(self._stale)

    def begin(self, model: torch.nn.Module, owner: Owner) -> None:
        if self.owner is owner:
            return
        if self.owner is not None:
            raise RuntimeError(
                "Model has already been wrapped in 'poptorch.trainingModel'. One executor trains "
                "a module at a time: call destroy() on the other first."
            )
        self.end(model)
        self._owner = weakref.ref(owner)
        model.__class__ = self._module_class = _wrapped_class(type(model), self)

    def end(self, model: torch.nn.Module) -> None:
        self._owner = None
        self.mark_current()
        if self._module_class is type(model):
            model.__class__ = type(model).__bases__[0]

    def refresh(self) -> bool:
        """Bring the weights back if they are stale, and say whether they were."""
        owner = self.owner
        return owner is not None and owner.copyWeightsToHostIfNeeded()

    def mark_stale(self, model: torch.nn.Module, names: Collection[str]) -> None:
        if self._stale:
            return
        for name, tensor in weights_of(model).items():
            if name in names:
                if isinstance(tensor, _Stale):  # another executor trains a module that shares it
                    tensor._settle()
                own = type(tensor)
                if own not in self._stale_classes:
                    members = {"_sharing": self, "_own_class": own}
                    self._stale_classes[own] = type(own.__name__, (_Stale, own), members)
                tensor.__class__ = self._stale_classes[own]
                self._stale[name] = tensor

    def mark_current(self) -> dict[str, torch.Tensor]:
        """Returns the tensors that were stale."""
        stale, self._stale = self._stale, {}
        for tensor in stale.values():
            if isinstance(tensor, _Stale):
                tensor.__class__ = tensor._own_class
        return stale


class _Stale(torch.Tensor):  # type: ignore[misc]
    """A tensor whose values are on a device. It stops being one at its first use."""

    _sharing: Sharing
    _own_class: type

    def _settle(self) -> None:
        sharing = self._sharing
        sharing.refresh()
        sharing.mark_current()  # even if its executor is gone

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for kind in types:
            if issubclass(kind, _Stale):
                kind._sharing.refresh()
                kind._sharing.mark_current()
        return function(*args, **(kwargs or {}))

    # These three look at the class before they use the tensor.

    def __repr__(self) -> str:
        self._settle()
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._settle()
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._settle()
        return self.__reduce_ex__(protocol)


def _wrapped_class(own: type, sharing: Sharing) -> type:
    """The module's class with PopTorch's two methods. Copies and pickles get the plain class."""

    def destroy(_module: Any) -> None:
        if (owner := sharing.owner) is not None:
            owner.destroy()

    def reduced(module: Any, protocol: int) -> Any:
        wrapped, module.__class__ = type(module), own
        try:
            # Later protocols insist that the object has the class that it is saved with.
            return module.__reduce_ex__(1)
        finally:
            module.__class__ = wrapped

    members = {
        "__module__": own.__module__,
        "__qualname__": own.__qualname__,
        "__reduce_ex__": reduced,
        "destroy": destroy,
        "copyWeightsToHostIfNeeded": lambda _module: sharing.refresh(),
    }
    return type(own.__name__, (own,), members)
