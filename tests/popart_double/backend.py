"""A test double of PopART 3.4: its documented rules, with the simulator's arithmetic.

It says nothing of how a real SDK behaves beyond those rules.
"""

from dataclasses import dataclass, field

from tests.popart_double.popdist import Popdist
from tests.popart_double.session import Session, need
from tests.popart_double.training import TrainingSession

current = None  # the Machine of the running test


@dataclass
class Device:
    ipus: int
    tiles: int = 1472
    architecture: str = "ipu2"
    attached: bool = False
    model_options: dict | None = None
    loaded: object = None


@dataclass
class Machine:
    devices: list = field(default_factory=list)
    sessions: list = field(default_factory=list)
    busy_for: float = 0  # attempts
    failures: dict = field(default_factory=dict)  # exceptions by the name of the call
    popdist: Popdist = field(default_factory=Popdist)

    def _may_fail(self, name):
        if name in self.failures:
            raise self.failures[name]

    def device_field(self, index, name):
        return getattr(self.devices[index], name)

    def enumerate(self, ipus):
        self._may_fail("enumerate")
        return [i for i, d in enumerate(self.devices) if d.ipus == ipus and not d.model_options]

    def try_acquire(self, ipus):
        need(ipus & (ipus - 1) == 0, "the number of IPUs must be a power of two")
        return max(map(self.try_acquire_by_id, self.enumerate(ipus)[:1]), default=-1)

    def try_acquire_by_id(self, index):
        self.busy_for -= 1
        if self.busy_for >= 0 or self.devices[index].attached:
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

    def detach(self, index):
        self.devices[index].attached = False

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
