"""Decide which steps go on which IPU."""

from __future__ import annotations

import bisect
import difflib
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.options import MAX_IPUS
from ipu_bridge.dialect.values import origins, source_names
from ipu_bridge.errors import OptionError
from ipu_bridge.planner.affinity import dividing_state, followers
from ipu_bridge.planner.costs import CostModel
from ipu_bridge.planner.liveness import lifetimes, live_bytes
from ipu_bridge.planner.partition import Chain, balanced_cuts, fewest_stages, tightest_reach
from ipu_bridge.planner.stages import Stage, TrainingLoad, code_bytes, relaid_bytes
from ipu_bridge.planner.steps import Buffer, Step, Steps

# A stage can need more than the sum of its steps. The search is then repeated with less capacity.
_RETRIES = 4


class Sharding:
    """Cuts the steps of a graph into stages, one for each IPU.

    A cut is the position, among the forward steps, of the first step of a stage. Outside a
    pipeline and training, some steps follow another to its stage: see `affinity`.
    """

    def __init__(
        self, steps: Steps, model: CostModel, load: TrainingLoad | None, pipelined: bool
    ) -> None:
        self._steps, self._model, self._load, self._pipelined = steps, model, load, pipelined
        forward = steps.forward
        self._leaders = {} if load or pipelined else followers(steps)
        # The positions of the steps that the cuts are chosen among.
        self._free = [index for index, step in enumerate(forward) if step not in self._leaders]
        spans = lifetimes(forward, steps.outputs, steps.state)
        self._live = live_bytes(spans, len(forward))
        ending = [0] * (len(forward) + 1)
        for span in spans:
            ending[span.last] += span.size
        target = model.target
        cycles_per_byte = target.hertz / target.link_bytes_per_second * (2 if load else 1)
        self.handover_cycles = [
            int((live - ends) * cycles_per_byte + 2 * model.constants.phase)
            for live, ends in zip(self._live, ending, strict=False)
        ]

    def ipus(self, cuts: Sequence[int]) -> dict[ir.Node, int]:
        """The IPU of each node, in the order that they run."""
        in_order = {s.node: bisect.bisect(cuts, i) for i, s in enumerate(self._steps.forward)}
        moved = in_order | {step.node: in_order[to.node] for step, to in self._leaders.items()}
        # The user's cuts can give an IPU only followers, and it then keeps them.
        return moved if len(set(moved.values())) > len(cuts) else in_order

    def stages(self, cuts: Sequence[int]) -> list[Stage]:
        groups: list[list[Step]] = [[] for _ in range(len(cuts) + 1)]
        home, pipelined = self.ipus(cuts), self._pipelined
        for step in (*self._steps.forward, *self._steps.backward):
            groups[home[step.node]].append(step)
        writer = {b: i for i, group in enumerate(groups) for step in group for b in step.writes}
        leaving = [
            {b for b in self._steps.outputs if writer.get(b, 0) == i} for i in range(len(groups))
        ]
        for index, group in enumerate(groups):
            for buffer in (
                b for step in group for b in step.reads if writer.get(b, index) != index
            ):
                leaving[writer[buffer]].add(buffer)
        stashes = (2 * after + 1 if pipelined else 1 for after in reversed(range(len(groups))))
        state: list[list[Buffer]] = [[] for _ in groups]
        for buffer, readers in self._state_readers(groups).items():
            state[readers[0] if readers else writer.get(self._steps.state[buffer], 0)].append(
                buffer
            )
        return [
            Stage(group, out, self._load, count, held)
            for group, out, count, held in zip(groups, leaving, stashes, state, strict=True)
        ]

    def link_cycles(self, cuts: Sequence[int], stages: Sequence[Stage]) -> list[float]:
        """The cycles that each stage spends on transfers between IPUs, per micro-batch.

        A stage hands its results to the next. It also sends its state to every other stage that
        reads it, and receives the new state if another stage computes that. A lookup that has
        followed its table there sends its result back.
        """
        cycles: list[float] = [*(self.handover_cycles[cut - 1] for cut in cuts), 0]
        home = self.ipus(cuts)
        for index, step in enumerate(self._steps.forward):
            if step.kernels and home[step.node] != bisect.bisect(cuts, index):
                cycles[home[step.node]] += self._transfer_cycles(step.writes[0])
        if not self._steps.state:
            return cycles
        readers = self._state_readers([stage.steps for stage in stages])
        source = {
            buffer: index
            for index, stage in enumerate(stages)
            for buffer in (*stage.state, *(b for step in stage.steps for b in step.writes))
        }
        for index, stage in enumerate(stages):
            for buffer in stage.state:
                transfers = len(readers[buffer][1:])
                if source.get(self._steps.state[buffer], index) != index:
                    transfers += 1
                cycles[index] += transfers * self._transfer_cycles(buffer)
        return cycles

    def _transfer_cycles(self, buffer: Buffer) -> float:
        target, phase = self._model.target, self._model.constants.phase
        return buffer.size / target.link_bytes_per_second * target.hertz + 2 * phase

    def _state_readers(self, groups: Sequence[Sequence[Step]]) -> dict[Buffer, list[int]]:
        """The stages that read each buffer of state, in order. It lives on the first."""
        if not self._steps.state:
            return {}
        reads = [{buffer for step in group for buffer in step.reads} for group in groups]
        return {
            buffer: [index for index, read in enumerate(reads) if buffer in read]
            for buffer in self._steps.state
        }

    def choose(self, num_ipus: int | str) -> tuple[list[int], list[Stage]]:
        """The cuts and stages that balance `num_ipus` IPUs, or for "auto" the fewest that fit."""
        steps = len(self._free)
        if num_ipus in (1, "auto") or steps < 2:
            whole = self.stages([])
            if num_ipus == 1 or steps < 2 or self._fullest(whole) <= 1:
                return [], whole
        chain, capacity, attempts = self._chain(), self._model.target.memory_bytes, []
        # A step too large for any IPU should not hide how many the rest need.
        floor = max(chain.need(index, index + 1) for index in range(steps))
        for _ in range(_RETRIES):
            needed = fewest_stages(chain.reach(max(capacity, floor))) or 1
            count = min(needed if isinstance(num_ipus, str) else num_ipus, MAX_IPUS, steps)
            cuts = balanced_cuts(chain, tightest_reach(chain, count, max(capacity, floor)), count)
            stages = self.stages(positions := [self._free[cut] for cut in cuts])
            attempts.append((fullest := self._fullest(stages), positions, stages))
            if fullest <= 1 or capacity <= floor or needed > count:
                break
            edges = itertools.pairwise([0, *cuts, steps])
            capacity = int(max(itertools.starmap(chain.need, edges)) / max(fullest, 1.03))
        return min(attempts, key=lambda attempt: attempt[0])[1:]

    def cuts_before(self, names: Sequence[str]) -> list[int]:
        """The cuts before these layers of the source, each named by itself or by its result."""
        first: dict[str, int] = {}
        for index, step in enumerate(self._steps.forward):
            for origin in origins(step.node):
                first.setdefault(origin.name, index)
        for step in self._steps.forward:
            for name in (name for value in step.node.outputs for name in source_names(value)):
                first.setdefault(name, first[origins(step.node)[0].name])
        for name in names:
            if name not in first:
                near = difflib.get_close_matches(name, list(first), n=3)
                hint = f" The closest: {', '.join(map(repr, near))}." if near else ""
                raise OptionError(f"split_at: no layer {name!r} runs on the device.{hint}")
        cuts = sorted({first[name] for name in names} - {0})
        if len(cuts) != len(names):
            raise OptionError(f"split_at={list(names)} would leave an IPU without layers.")
        return cuts

    def _fullest(self, stages: Sequence[Stage]) -> float:
        peaks = (stage.estimate(self._model).tile_bytes.max(initial=0) for stage in stages)
        return float(max(peaks) / self._model.target.tile_bytes)

    def _chain(self) -> Chain:
        """The cycles and memory of each step that follows no other, and of its backward steps."""
        model, load, tiles = self._model, self._load, self._model.target.tiles
        together: dict[object, list[Step]] = {step.node: [step] for step in self._steps.forward}
        for step in self._steps.backward:
            together[step.node].append(step)
        cycles, resident, transient, scale = [], [], [], 1 + model.constants.imbalance
        for index in self._free:
            (first, *rest), live = together[self._steps.forward[index].node], self._live[index]
            cost = model.of_all(kernel for step in (first, *rest) for kernel in step.kernels)
            held = {key: size * tiles for s in (first, *rest) for key, size in code_bytes(s, model)}
            for buffer in (b for step in (first, *rest) for b in step.reads):
                if buffer.is_weight:
                    held[buffer] = buffer.size + (load.extra_bytes(buffer) if load else 0)
                elif buffer in self._steps.state or (
                    load and not load.recompute and rest and buffer in (*first.reads, *first.writes)
                ):
                    held[buffer] = buffer.size
            cycles.append(int(cost.cycles))
            resident.append([(key, int(size * scale)) for key, size in held.items()])
            transient.append(
                int(
                    live * scale
                    + relaid_bytes(first) * model.constants.relayout
                    + cost.temporary_bytes * tiles * (1 + model.constants.temporary_imbalance)
                )
            )
        return Chain(cycles, self._cut_costs(sum(cycles)), resident, transient)

    def _cut_costs(self, total_cycles: int) -> list[int]:
        """A cut between the readers of a cache costs so much that only memory can force it."""
        forward, avoided = self._steps.forward, dividing_state(self._steps)
        lasts = [end - 1 for end in (*self._free[1:], len(forward))]
        penalty = total_cycles + max(self.handover_cycles)
        return [self.handover_cycles[i] + penalty * (forward[i] in avoided) for i in lasts]
