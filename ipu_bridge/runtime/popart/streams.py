"""PopART's settings for the way that a segment's placement streams."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipu_bridge.base.popart_options import usable_io_tiles
from ipu_bridge.executable.executable import Segment

# PopART reads an input's tile set and exchange strategy from the model's metadata, as numbers.
_OVERLAPPED_INPUT = {"__tile_set": "1", "__exchange_strategy": "1"}  # IO, OverlapInnerLoop


def overlaps(segment: Segment, users: Mapping[str, Any]) -> bool:
    """Options given to `load` may rule out what the planner chose."""
    planned = segment.placement.io_tiles
    return bool(planned and usable_io_tiles(users, planned))


def options(segment: Segment, users: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that `users`, the user's options, are then laid over."""
    placement = segment.placement
    found: dict[str, Any] = {}
    if placement.buffering_depth > 1:
        found["defaultBufferingDepth"] = placement.buffering_depth
    if placement.fast_streams:
        found["rearrangeAnchorsOnHost"] = False
    if overlaps(segment, users):
        found |= {
            "numIOTiles": placement.io_tiles,
            "useHostCopyOps": True,
            "enableExplicitMainLoops": True,
            "enableEfficientOverlapIOTopoCons": True,  # or constraints grow with the size squared
            "virtualGraphMode": "Auto",  # I/O tiles are a virtual graph, even on one IPU
        }
    elif placement.fast_streams and not placement.pipelined and not segment.state:
        found["groupHostSync"] = True  # with state, results would leave after its update
    return found


def input_metadata(segment: Segment) -> dict[str, str]:
    """The model's metadata that makes PopART load the inputs on the I/O tiles."""
    return {
        f"{key}/{value.name}": number
        for value in segment.streamed_inputs
        for key, number in _OVERLAPPED_INPUT.items()
    }
