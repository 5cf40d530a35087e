"""The error for a name that an adapter lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from ipu_bridge.errors import NotProvided


def not_provided(owner: str, name: str) -> NotProvided:
    return NotProvided(f"ipu_bridge does not provide {owner}.{name}; see docs/porting.md.")


class Adapter:
    """Stands for another library's class of the same name, and names what it lacks of it."""

    if not TYPE_CHECKING:  # or else any misspelt name would pass the type check

        def __getattr__(self, name: str) -> NoReturn:
            raise not_provided(type(self).__name__, name)
