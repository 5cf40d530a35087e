"""Programs import this module in any case, but use it only under poprun."""

from __future__ import annotations

from typing import Any

from ipu_bridge.errors import NotProvided


def __getattr__(name: str) -> Any:
    raise NotProvided(
        f"ipu_bridge does not provide popdist.poptorch.{name}. Use poptorch.Options(), whose "
        "Distributed group divides the data; see docs/poptorch.md."
    )
