"""The double of PopDist: its backend's life, and the barrier at every device program."""

import os
import time

from tests.popart_double.session import need

STATES = ["unregistered", "registered", "initialized", "finalized"]
# The calls of a session that run a device program. Loading the engine runs some.
PROGRAMS = {
    "load",
    "run",
    "weights_from_host",
    "weights_to_host",
    "set_seed",
    "update_optimizer",
}
PATIENCE_SECONDS = 30


class Popdist:
    def __init__(self):
        self.state, self.world = STATES[0], None

    def advance(self, state):
        need(STATES.index(state) == STATES.index(self.state) + 1, f"the backend is {self.state}")
        self.state = state
        if state == "initialized" and os.environ.get("PMI_SIZE", "1") != "1":
            from mpi4py import MPI

            self.world = MPI.COMM_WORLD.Dup()
        self._barrier(state)

    def before(self, call, options):
        if call in PROGRAMS:
            is_alone = not options["enableDistributedReplicatedGraphs"]
            need(is_alone or self.state == "initialized", f"the backend is {self.state}")
            self._barrier(call)

    def all_reduce(self, arrays):
        if self.world is None:
            return arrays
        return {name: self.world.allreduce(array) for name, array in arrays.items()}

    def _barrier(self, call):
        """A real one has no time limit, and does not notice that the programs differ."""
        if self.world is not None:
            request, deadline = self.world.Ibarrier(), time.monotonic() + PATIENCE_SECONDS
            while not request.Test():
                need(time.monotonic() < deadline, f"a pod would hang in {call}")
                time.sleep(1e-3)
            need(set(self.world.allgather(call)) == {call}, f"a pod would go astray in {call}")
