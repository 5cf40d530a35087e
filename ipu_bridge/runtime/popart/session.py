"""PopART's session, which keeps the variables with whichever graph is on the IPUs."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.tensors import IArray
from ipu_bridge.errors import DeviceError, InputError
from ipu_bridge.executable.executable import Segment
from ipu_bridge.interface.rows import Step
from ipu_bridge.runtime.devices import Device
from ipu_bridge.runtime.popart.engine import Engine
from ipu_bridge.runtime.popart.faults import FatalFault, TransientFault
from ipu_bridge.runtime.popart.training import TrainingEngine
from ipu_bridge.runtime.processes import processes

_log = logging.getLogger("ipu_bridge")


class PopartSession:
    """See `runtime.session.Session`. Variables cross the host only when the graph changes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._variables: dict[str, Array] = {}
        self._loaded: Engine | None = None  # the engine that is on the IPUs
        self._resident: Engine | None = None  # the same, while its variables are the newest
        self._lost: set[str] = set()  # variables whose newest values went with a fault

    def load(self, segment: Segment, shares_constants: bool) -> Step:
        if not segment.model.graph.outputs:  # every result is empty
            return lambda inputs: []
        with self._device.lock:
            self._evict()
            self._loaded = None  # compiling for a device makes PopART forget what is on it
            if segment.gradients:
                engine: Engine = TrainingEngine(
                    segment, segment.gradients, self._device, self._variables
                )
            else:
                engine = Engine(segment, self._device, self._variables)
        return functools.partial(self._run, engine)

    def read(self, names: Collection[str]) -> dict[str, Array]:
        with self._device.lock:
            self._require_kept(names)
            if self._resident and not self._resident.tensors.keys().isdisjoint(names):
                with self._watching(self._resident):
                    self._resident.pull()
            return {name: self._variables[name] for name in names}

    def write(self, values: Mapping[str, Array]) -> None:
        with self._device.lock:
            if self._resident and self._resident.tensors.keys() <= values.keys():
                self._resident = None  # nothing on the device is still wanted
            self._evict()
            self._variables.update(values)
            self._lost -= values.keys()

    def close(self) -> None:
        with self._device.lock:
            try:
                self._evict()
            finally:
                self._loaded = self._resident = None
                self._device.release()

    def _run(self, engine: Engine, inputs: Sequence[IArray]) -> list[Array]:
        with self._device.lock:
            if self._resident is not engine:
                self._evict()  # outside the retry, which would hide that variables were lost
            try:
                return self._attempt(engine, inputs)
            except TransientFault as fault:
                if engine.changes_variables:
                    raise
                _log.warning("%s Loading the model again, and repeating the call.", fault)
            return self._attempt(engine, inputs)

    def _attempt(self, engine: Engine, inputs: Sequence[IArray]) -> list[Array]:
        if self._resident is not engine:
            self._require_kept(engine.tensors)
            placement = engine.placement
            handle = self._device.handle(placement.target, placement.ipus, placement.replicas)
            with self._watching(engine):
                if self._loaded is not engine:
                    self._loaded = None
                    engine.driver.load(handle)
                    self._loaded = engine
                engine.push()
            self._resident = engine
        with self._watching(engine):
            results = engine.run(inputs)
        self._device.is_recovering = False
        return results

    def _evict(self) -> None:
        if self._resident:
            with self._watching(self._resident):
                self._resident.pull()
        self._resident = None

    def _require_kept(self, names: Collection[str]) -> None:
        if lost := sorted(self._lost.intersection(names)):
            raise DeviceError(
                f"The state {', '.join(map(repr, lost))} was lost when the IPU failed. Call "
                "reset_state() or write_state()."
            )

    @contextlib.contextmanager
    def _watching(self, engine: Engine) -> Iterator[None]:
        """After a failure the IPUs' memory is unknown, so the next call loads the engine again."""
        try:
            yield
        except InputError:  # refused before anything ran
            raise
        except DeviceError as error:
            raise self._after_failure(engine, error) from None

    def _after_failure(self, engine: Engine, error: DeviceError) -> DeviceError:
        if self._resident is engine or not engine.changes_variables:
            lost, outcome = engine.abandon()
        else:  # the host's variables are the newest, and may be newer than this engine knows
            lost, outcome = set(), "The weights and state are as they were before this call."
        self._lost |= lost
        was_loading = self._resident is not engine
        self._loaded = self._resident = None
        message = f"{str(error).rstrip('.')}. {outcome}".rstrip()
        # Processes that train together cannot go back to a snapshot one by one.
        is_shared = isinstance(engine, TrainingEngine) and processes().size > 1
        is_fatal = isinstance(error, FatalFault)
        if isinstance(error, TransientFault) or was_loading:
            is_fatal |= self._device.is_recovering or (is_shared and not was_loading)
            self._device.is_recovering = True
        if is_fatal:
            self._device.fail(str(error).rstrip("."))
            return FatalFault(f"{message} Have the IPUs reset, and start again.")
        return type(error)(message)
