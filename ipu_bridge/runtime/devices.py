"""Choose where a model runs, and hold the IPUs for it."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipu_bridge.base.checks import number, one_of
from ipu_bridge.base.files import StrPath, as_path
from ipu_bridge.base.forks import in_forked_child, never_free_in_child
from ipu_bridge.base.options import DEFAULT_TIMEOUT, DEVICES
from ipu_bridge.errors import DeviceError
from ipu_bridge.executable.executable import Placement
from ipu_bridge.planner.targets import TARGETS
from ipu_bridge.runtime.popart import sdk

_POLL_SECONDS = 0.25
_NAMES = {"ipu": "an IPU", "ipu_model": "Poplar's IPU Model", "simulator": "the built-in simulator"}
_log = logging.getLogger("ipu_bridge")
_announced: set[str] = set()
_holders: weakref.WeakSet[Device] = weakref.WeakSet()


class Device:
    """`kind` is "ipu", "ipu_model", "offline" or "simulator". IPUs are taken when a graph runs.

    It holds one of Poplar's devices at a time, because those of different sizes share IPUs.
    """

    def __init__(
        self, kind: str, reason: str = "", timeout: float = DEFAULT_TIMEOUT, cache_dir: str = ""
    ) -> None:
        self.kind, self.reason, self.cache_dir = kind, reason, cache_dir
        self._lock = threading.RLock()
        self.is_inherited = (
            False  # the SDK's side of it belongs to the process that forked this one
        )
        self._timeout = timeout
        self.popart_options: Mapping[str, Any] = {}  # the user's, for every graph of the model
        self.fault = ""  # why the IPUs can no longer be used, if so
        self.is_recovering = False  # no run has succeeded since a fault that a reload may clear
        self._held: Any = None
        self._last_compiled: tuple[str, int, int] | None = None  # the arguments of `handle`
        if kind != "simulator":
            never_free_in_child(self)
            in_forked_child(self, Device._after_fork)

    @property
    def lock(self) -> threading.RLock:
        """Held for every use of the IPUs, on which the graphs of one model take turns."""
        if self.is_inherited:
            raise DeviceError(
                f"A model on the device {self.kind!r} cannot be used in a forked process. Use it "
                'in the parent, or start the process with "spawn" and open the model there.'
            )
        return self._lock

    def _after_fork(self) -> None:
        self.is_inherited = True

    def __repr__(self) -> str:
        return f"<ipu_bridge device {self.kind!r}>"

    def announce(self) -> None:
        """Log the choice of device once in a process, unless the user made it."""
        if self.reason and self.reason not in _announced:
            _announced.add(self.reason)
            level = logging.INFO if self.kind == "ipu" else logging.WARNING
            _log.log(level, "Running on %s: %s.", _NAMES[self.kind], self.reason)

    def check_target(self, name: str) -> None:
        """Refuse IPUs of another architecture. "mk2" and "bow" share one."""
        found = {d.architecture for d in sdk.driver().list_devices(1)} if self.kind == "ipu" else ()
        if found and TARGETS[name].architecture not in found:
            fitting = " or ".join(repr(t.name) for t in TARGETS.values() if t.architecture in found)
            raise DeviceError(
                f"The model is planned for the target {name!r}, but the IPUs here are "
                f"{fitting or ', '.join(sorted(found))}. Compile it with that target."
            )

    def for_compiling(self, placement: Placement) -> Any:
        """The driver's device to compile for. No IPUs are taken, except under poprun."""
        self._last_compiled = needs = (placement.target, placement.ipus, placement.replicas)
        count = _rounded_up(placement.ipus, placement.replicas) * placement.replicas
        if self.kind == "offline":
            if sdk.poprun():
                raise DeviceError('device="offline" cannot compile for the devices of poprun.')
            return sdk.driver().create_offline_device(_description(placement.target, count))
        if self.kind == "ipu_model" or sdk.poprun():
            return self.handle(*needs)
        if not (found := sdk.driver().list_devices(count)):
            raise DeviceError(
                f"The model needs a device of {count} IPUs, and this machine has none that large "
                f"({len(sdk.driver().list_devices(1))} IPUs in all). Lower num_ipus or replicas."
            )
        return found[0]

    def handle(self, target: str, ipus_per_replica: int, replicas: int) -> Any:
        """The driver's device to run on. One of another size is given up, with its contents."""
        if self.kind == "offline":
            raise DeviceError(
                'device="offline" only compiles, and cannot run. Use device="ipu" with the same '
                'cache_dir, or device="simulator".'
            )
        each = _rounded_up(ipus_per_replica, replicas)
        count = each * replicas
        with self.lock:
            if self.fault:
                raise DeviceError(f"{self.fault}. Have the IPUs reset, and start again.")
            if self._held is None or self._held.ipus != count:
                self.release()
                if self.kind == "ipu":
                    self._held = self._acquire(count, each)
                    _holders.add(self)
                else:  # its default is four tiles
                    tiles = {"tilesPerIPU": str(TARGETS[target].tiles)}
                    self._held = sdk.driver().create_ipu_model(_description(target, count) | tiles)
            return self._held

    def reserve(self) -> None:
        """Take the IPUs for what has been compiled now, and not at the first call."""
        with self.lock:
            if self._last_compiled and self._held is None:
                self.handle(*self._last_compiled)

    def fail(self, fault: str) -> None:
        """Give the IPUs up for good, so that an operator can reset them."""
        self.fault = fault
        with contextlib.suppress(DeviceError):
            self.release()

    def _acquire(self, count: int, per_replica: int) -> Any:
        driver, assigned = sdk.driver(), sdk.poprun()
        if assigned and assigned.ipus_per_replica != per_replica:
            raise DeviceError(f"The model needs poprun's --ipus-per-replica to be {per_replica}.")
        deadline, told = time.monotonic() + self._timeout, False
        while not (
            found := driver.try_acquire_assigned(per_replica)
            if assigned
            else driver.try_acquire(count)
        ):
            if time.monotonic() >= deadline:
                own = sum(device._held.ipus for device in list(_holders) if device._held)
                ours = f" Other models of this process hold {own}; close() them." if own else ""
                raise DeviceError(
                    f"No {count} IPU(s) came free within {self._timeout:g} s.{ours} gc-monitor "
                    'shows who is using them. Raise timeout, or ask for device="simulator".'
                )
            if not told:
                _log.warning("The IPUs are busy; waiting up to %g s.", self._timeout)
            told = True
            time.sleep(min(_POLL_SECONDS, self._timeout))
        return found

    def release(self) -> None:
        with self.lock:
            held, self._held = self._held, None
            if held is not None:
                held.detach()


def _rounded_up(ipus_per_replica: int, replicas: int) -> int:
    """The IPUs that a replica gets. Poplar has devices only in powers of two."""
    if replicas.bit_count() != 1:
        raise DeviceError(f"Poplar needs replicas to be a power of two; got {replicas}.")
    return 1 << (ipus_per_replica - 1).bit_length()


def _description(target: str, ipus: int) -> dict[str, str]:
    return {"numIPUs": str(ipus), "ipuVersion": TARGETS[target].architecture}


SIMULATOR = Device("simulator")


@dataclass(frozen=True)
class Finding:
    kind: str
    available: bool
    detail: str


def survey() -> list[Finding]:
    """Each kind of device, the best first."""
    simulator = Finding(
        "simulator", True, "built in; runs on the CPU and is not Graphcore's IPU Model"
    )
    try:
        driver = sdk.driver()
    except DeviceError as error:
        return [
            Finding("ipu", False, str(error)),
            Finding("ipu_model", False, str(error)),
            simulator,
        ]
    try:
        ipus = driver.list_devices(1)
        kinds = ", ".join(sorted({f"{d.architecture} with {d.tiles} tiles" for d in ipus}))
        detail = f"found {len(ipus)} IPU(s), {kinds}" if ipus else "the Poplar SDK finds no IPU"
    except DeviceError as error:
        ipus, detail = [], f"IPUs cannot be listed ({error})"
    return [
        Finding("ipu", bool(ipus), detail),
        Finding("ipu_model", True, "the Poplar SDK is installed"),
        simulator,
    ]


def choose(
    request: str, timeout: float = DEFAULT_TIMEOUT, cache_dir: StrPath | None = None
) -> Device:
    one_of("device", request, DEVICES)
    settings = (number("timeout", timeout, 0), "" if cache_dir is None else str(as_path(cache_dir)))
    if request == "simulator":
        return Device(request, "", *settings)
    ipu, ipu_model, _ = survey()
    if request != "auto":
        found = ipu if request == "ipu" else ipu_model  # "offline" needs the same: the SDK
        if not found.available:
            raise DeviceError(f"The device {request!r} is not available: {found.detail}.")
        return Device(request, "", *settings)
    if sdk.wants_ipu_model() and ipu_model.available:
        return Device("ipu_model", "POPLAR_IPUMODEL is set", *settings)
    kind = "ipu" if ipu.available else "ipu_model" if ipu_model.available else "simulator"
    return Device(kind, ipu.detail, *settings)
