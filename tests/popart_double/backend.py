"""A test double of PopART 3.4: its documented rules, with the simulator's arithmetic.

It says nothing of how a real SDK behaves beyond those rules.
"""

from dataclasses import dataclass, field

from tests.popart_double.popdist import Popdist
from tests.popart_double.session import Session, need
from tests.popart_double.training import TrainingSession

current = None  # the Machine of the running test


class NeedsIpuReset(Exception):
    """Poplar's recoverable_runtime_error, with the action IPU_RESET."""


class NeedsPartitionReset(Exception):
    """The same, with the action PARTITION_RESET."""


class Unrecoverable(Exception):
    """Poplar's unrecoverable_runtime_error."""


class InvalidOption(Exception):
    """Poplar's invalid_option."""


@dataclass
class Device:
    ipus: int
    tiles: int = 1472
    architecture: str = "ipu2"
    attached: bool = False
    model_options: dict | None = None
    loaded: object = None
    first: int = 0  # of its IPUs; devices of different sizes are made of the same ones
    is_offline: bool = False
    needs_reset: bool = False

    @property
    def is_hardware(self):
        return not (self.model_options or self.is_offline)

    def overlaps(self, other):
        return self.first < other.first + other.ipus and other.first < self.first + self.ipus


@dataclass
class Machine:
    devices: list = field(default_factory=list)
    sessions: list = field(default_factory=list)
    busy_for: float = 0  # attempts
    failures: dict = field(default_factory=dict)  # by call: an exception, or a list for one each
    popdist: Popdist = field(default_factory=Popdist)

    def _may_fail(self, name):
        failure = self.failures.get(name)
        if isinstance(failure, list):
            failure = failure.pop(0) if failure else None
        if failure:
            for device in self.devices if isinstance(failure, NeedsIpuReset) else ():
                device.needs_reset = True
            raise failure

    def device_field(self, index, name):
        return getattr(self.devices[index], name)

    def enumerate(self, ipus):
        self._may_fail("enumerate")
        return [i for i, d in enumerate(self.devices) if d.ipus == ipus and d.is_hardware]

    def try_acquire(self, ipus):
        need(ipus & (ipus - 1) == 0, "the number of IPUs must be a power of two")
        return next((i for i in self.enumerate(ipus) if self.try_acquire_by_id(i) >= 0), -1)

    def try_acquire_by_id(self, index):
        self.busy_for -= 1
        taken = (d for d in self.devices if d.attached and d.is_hardware)
        if self.busy_for >= 0 or any(map(self.devices[index].overlaps, taken)):
            return -1
        self.devices[index].attached = True
        return index

    def assigned_id(self, ipus_per_replica):
        return len(self.devices) - 1

    def create_ipu_model(self, options):
        need(
            options.keys() <= {"numIPUs", "tilesPerIPU", "compileIPUCode", "ipuVersion"}, "bad key"
        )
        self.devices.append(Device(int(options["numIPUs"]), attached=True, model_options=options))
        return len(self.devices) - 1

    def create_offline(self, options):
        need(options.keys() <= {"numIPUs", "ipuVersion", "syncPattern", "gatewayMode"}, "bad key")
        ipus, architecture = int(options["numIPUs"]), options["ipuVersion"]
        self.devices.append(Device(ipus, architecture=architecture, is_offline=True))
        return len(self.devices) - 1

    def detach(self, index):
        self.devices[index].attached, self.devices[index].loaded = False, None

    def set_device(self, session, index):
        need(self.devices[index].ipus == self.sessions[session].device.ipus, "another target")
        self.sessions[session].device = self.devices[index]

    def set_patterns(self, session, patterns):
        self.sessions[session].patterns = patterns

    def has_info(self, session, name):
        return self.sessions[session].has_info(name)

    def create_session(self, model, flow, device, options, *training):
        self._may_fail("create")
        kind = TrainingSession if training else Session
        self.sessions.append(kind(self, model, flow, self.devices[device], options, *training))
        return len(self.sessions) - 1

    def session(self, index, name, *arguments):
        self._may_fail(name)
        self.popdist.before(name, self.sessions[index].options)
        self.sessions[index].calls += [name] * (name != "info")
        return getattr(self.sessions[index], name)(*arguments)
