"""What a backend provides."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Protocol

from ipu_bridge.base.dtypes import Array
from ipu_bridge.errors import TrainingError
from ipu_bridge.executable.executable import Segment
from ipu_bridge.interface.rows import Step


class Session(Protocol):
    """The variables of one executable, and the segments that use them, on one device.

    A variable's array is replaced and never written to, so whoever holds one holds a snapshot.
    """

    def load(self, segment: Segment, shares_constants: bool) -> Step:
        """The function that runs a step of the segment, which stays loaded while that is held.

        It takes and gives the graph's streamed ports, in the graph's dtypes. Several threads may
        call it, unless the segment changes variables. `shares_constants` says that other segments
        of the session have the same weights.
        """

    def read(self, names: Collection[str]) -> dict[str, Array]: ...

    def write(self, values: Mapping[str, Array]) -> None: ...

    def close(self) -> None:
        """Release the device. The variables can still be read."""


def diverged(what: str, steps_taken: int, steps_kept: int) -> TrainingError:
    return TrainingError(
        f"The {what} is not finite at step {steps_taken + 1}. The weights are as they were after "
        f"step {steps_kept}. Check the data for NaN, or lower the learning rate or loss_scale."
    )
