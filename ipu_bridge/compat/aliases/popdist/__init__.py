"""PopDist's answers to a program that poprun did not start: it is the only instance."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from ipu_bridge.errors import NotProvided
from ipu_bridge.runtime.popart import sdk

if __name__ == "popdist" and sdk.poprun():
    raise ModuleNotFoundError(
        "ipu_bridge does not provide popdist under poprun. Remove its calls, and divide the data "
        "with Options.Distributed; see docs/poptorch.md.",
        name=__name__,
    )


def isPopdistEnvSet() -> bool:
    return False


def init() -> None:
    """A single instance has no others to connect to."""


def getNumInstances() -> int:
    return 1


def getInstanceIndex() -> int:
    return 0


def getNumLocalReplicas() -> int:
    """This counts what poprun assigned, and not `Options.replicationFactor`."""
    return 1


def getNumTotalReplicas() -> int:
    return 1


def execute_on_instances(
    instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return function(*args, **kwargs) if getInstanceIndex() in instances else None


def __getattr__(name: str) -> Any:
    raise NotProvided(f"ipu_bridge does not provide popdist.{name}; see docs/poptorch.md.")
