"""Keep the coding of large messages off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ipu_bridge.base.collector import rare_collections

LARGE_BYTES = 2**18
# One thread, so that only one large message at a time is held as Python objects.
_CODER = ThreadPoolExecutor(1)
_T = TypeVar("_T")


async def coded(size: int, function: Callable[..., _T], *arguments: Any) -> _T:
    """Call the function, which works on about `size` bytes."""
    if size <= LARGE_BYTES:
        return function(*arguments)
    # The collector would walk the lists again and again as they are made.
    coding = rare_collections()(function)
    return await asyncio.get_running_loop().run_in_executor(_CODER, coding, *arguments)
