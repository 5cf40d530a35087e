"""PopTorch's tracepoints. They record nothing here, as there without the SDK's libpvti."""

from __future__ import annotations

import contextlib
import os
from typing import TypeVar

from ipu_bridge.compat.poptorch.logs import log_ignored

_Object = TypeVar("_Object")


class Channel:
    def __init__(self, name: str) -> None:
        if "PVTI_OPTIONS" in os.environ:
            log_ignored("PVTI tracing")

    def instrument(self, obj: _Object, *methods: str) -> _Object:
        return obj

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
