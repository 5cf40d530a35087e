"""Turn `Options` into our keywords: each option is passed on, logged as ignored, or refused."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipu_bridge.compat.poptorch.options import Options


def keywords(options: Options, training: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if training and options.exists("random_seed"):
        found["seed"] = options.random_seed % 2**64
    return found
