"""PopTorch's execution strategies, and what they make of a traced model's blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ipu_bridge.compat.poptorch.enums import AutoStage, Liveness
from ipu_bridge.compat.poptorch.errors import Misuse
from ipu_bridge.compat.poptorch.logs import log_once
from ipu_bridge.compat.poptorch.tracing import BlockStart, Trace
from ipu_bridge.errors import OptionError

if TYPE_CHECKING:
    from ipu_bridge.compat.poptorch.options import Options

_Built = TypeVar("_Built")
_PLANNER_PLACES = "The planner places the layers instead, which changes no result."


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        if not all(isinstance(block_id, str) for block_id in block_ids):
            raise Misuse(f"Block IDs are supposed to be strings; got {block_ids}.")
        self.blocks = block_ids
        self._ipu: int | None = None

    def ipu(self, ipu: int) -> Self:
        """Choose the stage's IPU, over that of its blocks."""
        if not isinstance(ipu, int):
            raise Misuse(f"An IPU is given by its number; got {ipu!r}.")
        self._ipu = ipu
        return self


class Phase:
    """Stages that run at the same time. Block IDs make one stage."""

    def __init__(self, *arg: Any) -> None:
        are_stages = all(isinstance(each, Stage) for each in arg)
        self.stages: Sequence[Stage] = arg if are_stages else [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        """Choose an IPU for each stage."""
        if len(ipus) != len(self.stages):
            raise Misuse(f"The phase has {len(self.stages)} stages; got {len(ipus)} IPUs.")
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)


class Strategy:
    """Knows the stage of each block, and from that its IPU."""

    _pipelines = False

    def __init__(
        self, stages: Iterable[Stage], auto_stage: AutoStage = AutoStage.SameAsIpu
    ) -> None:
        self._stages, self._auto_stage = list(stages), auto_stage
        self._stage_of: dict[Hashable, Stage] = {}
        for stage in self._stages:
            for block in stage.blocks:
                if block in self._stage_of:
                    raise Misuse(f"Block {block!r} is associated with more than one stage.")
                self._stage_of[block] = stage

    def stage(self, block_id: Hashable) -> Stage:
        """The stage that was given for this block."""
        if block_id not in self._stage_of:
            raise Misuse(
                f"Unknown Block {block_id!r}: the execution strategy has {list(self._stage_of)}."
            )
        return self._stage_of[block_id]

    def _ipus(self, starts: Sequence[BlockStart]) -> list[int]:
        """A stage's own IPU comes first, then its block's, and then the stage's number."""
        numbers: dict[Hashable, int] = {}
        ipus = []
        for start in starts:
            stage = self.stage(start.user_id) if self._stages else Stage()
            if self._stages:
                number = self._stages.index(stage)
            elif self._auto_stage == AutoStage.AutoIncrement:
                number = numbers.setdefault(start.user_id, len(numbers) + 1)
            elif start.ipu_id is not None:
                number = numbers.setdefault(start.user_id, start.ipu_id)
            elif start.user_id in numbers:
                number = numbers[start.user_id]
            else:
                raise Misuse(
                    f"With AutoStage.SameAsIpu, no IPU was specified for block {start.user_id}. "
                    "Give it an ipu_id, or name it in the execution strategy."
                )
            ipus.append(next(ipu for ipu in (stage._ipu, start.ipu_id, number) if ipu is not None))
        return ipus


class PipelinedExecution(Strategy):
    """The IPUs overlap micro-batches. It takes an `AutoStage`, or stages or block IDs in order."""

    _pipelines = True

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], AutoStage):
            super().__init__([], args[0])
        else:
            super().__init__(map(_as_stage, args))


class ShardedExecution(PipelinedExecution):
    """The IPUs take turns on one micro-batch."""

    _pipelines = False


class _PhasedExecution(Strategy):
    """Phases would take turns in the IPUs' memory. Here the whole model stays on the IPUs."""

    def __init__(self, *phases: Any) -> None:
        if not phases:
            raise Misuse("Phased execution has no AutoStage: give its phases.")
        self._phases = list(map(_as_phase, phases))
        super().__init__(stage for phase in self._phases for stage in phase.stages)

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """It has no effect, as there are no phases to separate."""
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Phases on two groups of IPUs in turn. It runs sharded, with its weights on the IPUs."""

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        """It has no effect: activations stay on the IPUs."""
        return self


class SerialPhasedExecution(_PhasedExecution):
    """Phases on one group of IPUs. It runs sharded, with its weights on the IPUs."""

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        """It has no effect: activations stay on the IPUs."""
        if not isinstance(liveness, Liveness):
            raise Misuse(f"setTensorsLiveness takes a Liveness; got {liveness!r}.")
        return self


def placement(trace: Trace, options: Options) -> dict[str, Any]:
    """Our keywords for the model's blocks and checkpoints, under the options' strategy."""
    strategy = options._execution_strategy
    keywords: dict[str, Any] = {}
    if not strategy._pipelines:
        keywords["pipelining"] = False
    if trace.checkpoints:
        keywords["recompute"] = True
    if isinstance(strategy, _PhasedExecution):
        log_once("Phased execution runs as sharded execution: the whole model stays on the IPUs.")
    runs = _runs(trace, strategy._ipus(trace.blocks))
    order = [ipu for ipu, _ in runs]
    if len(set(order)) < len(order):
        log_once(f"The blocks return to an IPU that they left, as in {order}. {_PLANNER_PLACES}")
    elif len(runs) > 1:
        if order != list(range(len(order))):
            log_once(f"The blocks' IPUs {order} are numbered from 0, in the order of their use.")
        keywords |= {"num_ipus": len(runs), "split_at": [scope for _, scope in runs[1:]]}
        if strategy._pipelines:
            keywords["recompute"] = True  # as PopTorch does in a pipeline
    return keywords


def placed(trace: Trace, build: Callable[[], _Built]) -> _Built:
    """Build with the trace's `placement`, and without its blocks if no cut can be made at one.

    Only compiling shows that a block has no work of its own, as when it is fused or folded away.
    """
    try:
        return build()
    except OptionError as error:
        if not (trace.blocks and str(error).startswith("split_at")):
            raise
    log_once(f"A block that compiles to nothing of its own cannot begin an IPU. {_PLANNER_PLACES}")
    trace.blocks.clear()
    return build()


def _runs(trace: Trace, ipus: Sequence[int]) -> list[tuple[int, str]]:
    """Each stretch of forward that stays on one IPU, with the name of its first nodes."""
    places = [(0, "")] if trace.computes_before_blocks else []
    places += [(ipu, at.scope) for ipu, at in zip(ipus, trace.blocks, strict=True) if at.computes]
    return [next(run) for _, run in itertools.groupby(places, key=lambda place: place[0])]


def _as_stage(given: Stage | str | Sequence[str]) -> Stage:
    if isinstance(given, Stage):
        return given
    return Stage(given) if isinstance(given, str) else Stage(*given)


def _as_phase(given: Any) -> Phase:
    if isinstance(given, Phase):
        return given
    return Phase(*given) if isinstance(given, list) else Phase(given)
