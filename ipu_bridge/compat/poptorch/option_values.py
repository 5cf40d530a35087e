"""What `Options` and its groups share: typed values that are read as attributes, and freezing."""

from __future__ import annotations

import copy
from typing import Any, Self

from ipu_bridge.compat.poptorch.errors import BadAttribute, require, require_type


class Freezable:
    """Frozen once a loader or a compiled model depends on it. A deep copy can change again."""

    _is_frozen = False

    def _freeze(self) -> None:
        self._set_frozen(True)

    def _unfreeze(self) -> None:
        self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._set_frozen(frozen)

    def checkIsFrozen(self) -> None:
        if self._is_frozen:
            raise BadAttribute(
                "Can't modify frozen Options: a model or a DataLoader uses them. Change a clone()."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return twin


class OptionValues(Freezable):
    """A value keeps the type of its default, and a misspelt name is an error."""

    _values: dict[str, Any]

    def __init__(self, **defaults: Any) -> None:
        """Subclasses call this last, since no attribute can be added after it."""
        self._values = defaults

    def set(self, **values: Any) -> None:
        self.checkIsFrozen()
        for name, value in values.items():
            require(self.exists(name), f"Invalid option {name}; there are {list(self._values)}.")
            require_type(name, value, type(self._values[name]))
            self._values[name] = value

    def createOrSet(self, **values: Any) -> None:
        self.checkIsFrozen()
        for name, value in values.items():
            self._values.setdefault(name, value)
        self.set(**values)

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self.checkIsFrozen()
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def _with(self, **values: Any) -> Self:
        self.createOrSet(**values)
        return self

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})  # there are none yet while it is unpickled
        if name not in values:
            raise BadAttribute(f"Invalid attribute {name} of {type(self).__name__}.")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen()
        if not name.startswith("_"):
            self.set(**{name: value})
        elif name in vars(self) or "_values" not in vars(self):
            vars(self)[name] = value
        else:
            raise BadAttribute(f"Invalid private attribute {name} of {type(self).__name__}.")

    def __repr__(self) -> str:
        return described(self, self._values)


def described(owner: object, values: dict[str, Any]) -> str:
    return f"{type(owner).__name__}({', '.join(f'{k}={v!r}' for k, v in values.items())})"
