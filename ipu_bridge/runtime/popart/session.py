"""PopART's session, which keeps the variables with whichever graph is on the IPUs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.executable.executable import Segment
from ipu_bridge.interface.rows import Step
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart.engine import Engine
from ipu_bridge.runtime.popart.training import TrainingEngine


class PopartSession:
    """See `runtime.session.Session`. Variables cross the host only when the graph changes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._variables: dict[str, Array] = {}
        self._resident: Engine | None = None  # the engine whose variables are the newest

    def load(self, segment: Segment, shares_constants: bool) -> Step:
        if not segment.model.graph.outputs:  # every result is empty
            return lambda inputs: []
        with self._device.lock:
            self._evict()  # compiling loads the new engine
            if segment.gradients:
                engine: Engine = TrainingEngine(
                    segment, segment.gradients, self._device, self._variables
                )
            else:
                engine = Engine(segment, self._device, self._variables)
        return functools.partial(self._run, engine)

    def read(self, names: Collection[str]) -> dict[str, Array]:
        with self._device.lock:
            if self._resident and not self._resident.tensors.keys().isdisjoint(names):
                self._resident.pull()
            return {name: self._variables[name] for name in names}

    def write(self, values: Mapping[str, Array]) -> None:
        with self._device.lock:
            if self._resident and self._resident.tensors.keys() <= values.keys():
                self._resident = None  # nothing on the device is still wanted
            self._evict()
            self._variables.update(values)

    def close(self) -> None:
        with self._device.lock:
            try:
                self._evict()
            finally:
                self._resident = None
                self._device.release()

    def _run(self, engine: Engine, inputs: Sequence[IArray]) -> list[Array]:
        with self._device.lock:
            if self._resident is not engine:
                self._evict()
                engine.push()
                self._resident = engine
            return engine.run(inputs)

    def _evict(self) -> None:
        if self._resident:
            self._resident.pull()
        self._resident = None
