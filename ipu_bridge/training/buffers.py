"""The buffers that a model's forward updates, other than BatchNorm's statistics."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ipu_bridge.base.dtypes import BF16, F32, Array
from ipu_bridge.base.files import StrPath
from ipu_bridge.errors import FileError, OptionError
from ipu_bridge.frontends.source import Source
from ipu_bridge.runtime.processes import processes


class Buffers:
    """A source's state, which the device holds, and its counters, which follow from the steps."""

    def __init__(self, source: Source, calls_per_step: int) -> None:
        if source.state and source.example_shapes is None:
            raise OptionError("The model has variables of its own. Train its source instead.")
        if source.state and processes().size > 1:
            raise OptionError(
                f"The model's forward updates the buffer {next(iter(source.state))!r}, and each "
                "process would have another value for it. Train in one process."
            )
        self._counters, self._calls_per_step = source.counters, calls_per_step
        self.initial = {  # a checkpoint cannot hold bfloat16
            name: initial.astype(F32 if initial.dtype == BF16 else initial.dtype)
            for name, (_, initial) in source.state.items()
        }

    def in_own_dtypes(self, held: Mapping[str, Array]) -> dict[str, Array]:
        """Copies of what the device holds, which may have narrowed it."""
        return {name: data.astype(self.initial[name].dtype) for name, data in held.items()}

    def counters(self, steps: int) -> dict[str, Array]:
        calls = steps * self._calls_per_step
        return {
            name: np.asarray(initial + increment * calls, initial.dtype)
            for name, (initial, increment) in self._counters.items()
        }

    def check(self, stored: Mapping[str, Array], path: StrPath) -> None:
        """Refuse the buffers of another model."""
        found, wanted = (
            {name: (data.dtype.name, data.shape) for name, data in buffers.items()}
            for buffers in (stored, self.initial)
        )
        if found != wanted:
            raise FileError(f"{path} is of another model: its buffers are {found}, not {wanted}.")
