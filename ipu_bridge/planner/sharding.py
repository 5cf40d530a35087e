"""Decide which steps go on which IPU."""

from __future__ import annotations

import bisect
import difflib
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.dialect.values import origins, source_names
from ipu_bridge.errors import OptionError
from ipu_bridge.planner.affinity import dividing_state, followers
from ipu_bridge.planner.costs import CostModel
from ipu_bridge.planner.liveness import lifetimes, live_bytes
from ipu_bridge.planner.partition import Chain, balanced_cuts, fewest_stages, tightest_reach
from ipu_bridge.planner.proportions import Proportions, first_that
from ipu_bridge.planner.stages import Stage, TrainingLoad, code_bytes, relaid_bytes
from ipu_bridge.planner.steps import Buffer, Step, Steps

# A stage can need more than the sum of its steps. The search is then repeated with less capacity.
_RETRIES = 4
_MOST_SLOWDOWN = 1.5


def handed_out(ipus: int) -> int:
    """Poplar's devices have a power of two of IPUs."""
    return 1 << (ipus - 1).bit_length()


class Sharding:
    """Cuts the steps of a graph into stages, one for each IPU.

    A cut is the position, among the forward steps, of the first step of a stage. Outside a
    pipeline and training, some steps follow another to its stage: see `affinity`.
    """

    def __init__(
        self, steps: Steps, proportions: Proportions, load: TrainingLoad | None, pipelined: bool
    ) -> None:
        self._proportions, model = proportions, proportions.model(proportions.allowed[0])
        self._chains: dict[float, Chain] = {}
        self._splits: dict[tuple[int, ...], list[Stage]] = {}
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

    def choose(self, num_ipus: int | str, most: int) -> tuple[list[int], list[Stage]]:
        """The cuts and stages that balance `num_ipus` IPUs.

        "auto" is the fewest that fit at any allowed memory proportion, up to `most`.
        """
        most = min(most, len(self._free))
        count = self._fewest(most) if isinstance(num_ipus, str) else num_ipus
        cuts = self._cuts_for(min(count, len(self._free)))
        return cuts, self._split(cuts)

    def _fewest(self, most: int) -> int:
        allowed = self._proportions.allowed
        if most < 2 or any(self._fullest([], share) <= 1 for share in (allowed[0], allowed[-1])):
            return 1
        least = allowed[-1]
        count = len(self._balanced(least, range(1, most + 1))) + 1
        # The chain only approximates a stage, so one IPU fewer may do.
        while count > 2 and self._fits_on(count - 1, least):
            count -= 1
        if count == 1:
            return 2 if self._fits_on(2, least) else 1
        # IPUs that are handed out anyway are worth using where the proportion would cost much.
        spare = min(handed_out(count), most)
        if spare > count and self._fits_on(count, least) and self._fits_on(spare, least):
            stages = self._split(self._cuts_for(count))
            return spare if self._proportions.slowdown(stages) > _MOST_SLOWDOWN else count
        return count

    def _cuts_for(self, count: int) -> list[int]:
        """The cuts for the largest proportion at which this many IPUs all fit."""
        if count < 2:
            return []
        allowed = self._proportions.allowed
        share = first_that(lambda share: self._fits_on(count, share), allowed)
        return self._balanced(share, [count])

    def _fits_on(self, count: int, share: float) -> bool:
        return self._fullest(self._balanced(share, [count]), share) <= 1

    def _balanced(self, share: float, counts: Sequence[int]) -> list[int]:
        """The cuts for the first of these numbers of IPUs that suffices, or else for the last."""
        if share not in self._chains:
            self._chains[share] = self._chain(self._proportions.model(share))
        chain, capacity, attempts = self._chains[share], self._model.target.memory_bytes, []
        steps = len(self._free)
        # A step too large for any IPU should not hide how many the rest need.
        floor = max(chain.need(index, index + 1) for index in range(steps))
        for _ in range(_RETRIES):
            needed = fewest_stages(chain.reach(max(capacity, floor))) or 1
            count = min(max(needed, counts[0]), counts[-1])
            cuts = balanced_cuts(chain, tightest_reach(chain, count, max(capacity, floor)), count)
            positions = [self._free[cut] for cut in cuts]
            attempts.append((fullest := self._fullest(positions, share), positions))
            if fullest <= 1 or capacity <= floor or needed > count:
                break
            edges = itertools.pairwise([0, *cuts, steps])
            capacity = int(max(itertools.starmap(chain.need, edges)) / max(fullest, 1.03))
        return min(attempts, key=lambda attempt: attempt[0])[1]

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

    def _split(self, cuts: Sequence[int]) -> list[Stage]:
        """As `stages`, remembered, because a search meets the same cuts many times."""
        if (key := tuple(cuts)) not in self._splits:
            self._splits[key] = self.stages(cuts)
        return self._splits[key]

    def _fullest(self, cuts: Sequence[int], share: float) -> float:
        return self._proportions.fullest(self._split(cuts), share)

    def _chain(self, model: CostModel) -> Chain:
        """The cycles and memory of each step that follows no other, and of its backward steps."""
        load, tiles = self._load, model.target.tiles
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
        # A chain needs one size for each key, and kernels that share code differ a little in it.
        sizes = dict(sorted(itertools.chain(*resident), key=lambda item: item[1]))
        resident = [[(key, sizes[key]) for key, _ in items] for items in resident]
        return Chain(cycles, self._cut_costs(sum(cycles)), resident, transient)

    def _cut_costs(self, total_cycles: int) -> list[int]:
        """A cut between the readers of a cache costs so much that only memory can force it."""
        forward, avoided = self._steps.forward, dividing_state(self._steps)
        lasts = [end - 1 for end in (*self._free[1:], len(forward))]
        penalty = total_cycles + max(self.handover_cycles)
        return [self.handover_cycles[i] + penalty * (forward[i] in avoided) for i in lasts]
