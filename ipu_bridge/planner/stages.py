"""The memory and cycles of the steps that share one IPU."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.planner.costs import Cost, CostModel
from ipu_bridge.planner.kernels import Map, Product, Sorting, distinct
from ipu_bridge.planner.liveness import allocate, lifetimes, live_bytes
from ipu_bridge.planner.steps import Buffer, Step
from ipu_bridge.planner.targets import MEMORY_ELEMENT_BYTES

_INTERLEAVED_SHARE = 0.25  # of a product's temporaries: one operand


@dataclass(frozen=True)
class TrainingLoad:
    """What the optimizer and the schedule add to a training graph."""

    state_tensors: int = 0  # for each weight
    accumulation: int = 1
    recompute: bool = False
    state_on_chip: bool = True
    shares_state: bool = False  # whether each replica streams only its part of the state
    takes_norms: bool = False  # of each weight and of its step, as LAMB does
    returned_bytes: int = 0  # of gradients that cross to the host for each micro-batch

    def extra_bytes(self, weight: Buffer) -> int:
        """The on-chip bytes of a weight's optimizer state and gradient accumulator."""
        if not weight.is_trainable:
            return 0
        copies = self.state_tensors if self.state_on_chip else 0
        if self.accumulation > 1:
            copies += 1
        return weight.size * copies


def code_bytes(step: Step, model: CostModel) -> Iterator[tuple[Hashable, float]]:
    """The bytes of code on each tile, in pieces. Pieces with equal keys are stored once.

    Poplar outlines equal kernels, and kernels of one kind share their vertex code.
    """
    c, all_tiles = model.constants, model.target.tiles
    for kernel in distinct(step.kernels):
        share, kind = model.of(kernel).tiles / all_tiles, type(kernel).__name__
        exchanges = 0.25 if isinstance(kernel, Map) else 1
        yield (kind, kernel), c.code_per_kernel * exchanges  # idle tiles join in too
        calls = len(kernel.passes()) if isinstance(kernel, Sorting) else 1
        yield (step, kind, kernel), c.code_per_call * exchanges * calls
        if isinstance(kernel, Product):
            variant = (
                kernel.itemsize,
                kernel.window > 1,
                kernel.is_weight_gradient,
                kernel.rearranged > 0,
            )
            yield (variant, round(share, 1)), c.code_per_product_kind * share
        else:
            name = kernel.name if isinstance(kernel, Map) else kind
            yield (name, round(share, 1)), c.code_per_kind * share


def relaid_bytes(step: Step) -> int:
    """The bytes of activations that a product copies into a layout of its own."""
    if any(isinstance(kernel, Product) for kernel in distinct(step.kernels)):
        return sum(b.size for b in (*step.reads, *step.writes) if not b.is_weight)
    return 0


class Estimate(NamedTuple):
    costs: list[Cost]  # by step
    tile_bytes: Array  # on the fullest tile, by step
    code_bytes: float
    temporary_bytes: float
    total_bytes: float
    cycles: float  # of one micro-batch
    gaps_end: float  # the address that buffers reach which cannot start at the lowest one


class Stage:
    """The steps on one IPU, with the weights, state and activations that it must hold."""

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Collection[Buffer],
        load: TrainingLoad | None = None,
        stashes: int = 1,
        state: Sequence[Buffer] = (),
    ) -> None:
        """`stashes` micro-batches wait here for their backward pass, and `state` lives here."""
        self.state = state
        self.state_bytes = sum(buffer.size for buffer in state)
        self.steps, self._recomputes = steps, bool(load and load.recompute)
        self.weights = list(dict.fromkeys(b for step in steps for b in step.reads if b.is_weight))
        self.weight_bytes = sum(buffer.size for buffer in self.weights)
        self._load = load
        self.lifetimes = lifetimes(steps, outputs, set(state))
        self.live = live_bytes(self.lifetimes, len(steps))
        self.stash_bytes = 0.0
        if load is None:
            offsets = allocate(self.lifetimes)
            self.offsets = {b.name: at for span, at in offsets.items() for b in span.buffers}
            self.arena_bytes = float(
                max((at + span.size for span, at in offsets.items()), default=0)
            )
        else:
            self._hold_for_backward(stashes)
            self.offsets, self.arena_bytes = {}, float(self.live.max(initial=0))

    def _hold_for_backward(self, stashes: int) -> None:
        """Count the activations that wait for the backward pass, with or without recomputation."""
        turn = sum(not step.is_backward for step in self.steps)
        kept = [span for span in self.lifetimes if span.first < turn <= span.last < len(self.steps)]
        held = live_bytes(kept, len(self.steps))
        total = float(held.max(initial=0))
        if not (self._recomputes and total):
            self.stash_bytes = total * (stashes - 1)
            return
        # Only checkpoints are kept, and one segment between two of them is recomputed at a time.
        crossing = live_bytes(lifetimes(self.steps[:turn], ()), turn)
        windows = np.minimum(held[:turn] / total, 1 - 1e-9)

        def checkpoints(segments: int) -> float:
            nearest = np.round(windows * segments)
            places = (crossing[nearest == cut] for cut in range(1, segments))
            return float(crossing[0] + sum(place.min(initial=total / segments) for place in places))

        best = min(
            (1, 2, 3, 4, 6, 8, 12, 16, 24), key=lambda n: stashes * checkpoints(n) + total / n
        )
        self.stash_bytes = stashes * checkpoints(best)
        self.live = self.live - held * (1 - 1 / best)

    @functools.cached_property
    def trainable_bytes(self) -> int:
        return sum(buffer.size for buffer in self.weights if buffer.is_trainable)

    @property
    def optimizer_bytes(self) -> int:
        return sum(map(self._load.extra_bytes, self.weights)) if self._load else 0

    @property
    def visiting_bytes(self) -> int:
        """The most offloaded optimizer state that is on the chip at once, during the update.

        PopART fetches it weight by weight only if the update follows an accumulation loop.
        """
        if self._load is None or self._load.state_on_chip:
            return 0
        sizes = [buffer.size for buffer in self.weights if buffer.is_trainable]
        at_once = max(sizes, default=0) if self._load.accumulation > 1 else sum(sizes)
        return at_once * self._load.state_tensors

    def offloaded(self) -> Stage:
        """The same stage with its optimizer state off the chip."""
        other = copy.copy(self)
        other._load = self._load and replace(self._load, state_on_chip=False)
        return other

    def estimate(self, model: CostModel) -> Estimate:
        tiles, imbalance = model.target.tiles, 1 + model.constants.imbalance
        costs = [model.of_all(step.kernels) for step in self.steps]
        code = tiles * sum(dict(item for s in self.steps for item in code_bytes(s, model)).values())
        always = self.weight_bytes + self.state_bytes + self.optimizer_bytes + self.stash_bytes
        always += code
        on_tile, in_use = np.reshape([cost[3:] for cost in costs], (-1, 2)).T
        relaid = np.array([relaid_bytes(step) for step in self.steps]) * model.constants.relayout
        # Temporaries use the gaps that the arena has while their step runs.
        moving = np.maximum(
            (self.live * imbalance + relaid) / tiles
            + on_tile * (1 + model.constants.temporary_imbalance),
            self.arena_bytes / tiles,
        )
        peak = max(self.arena_bytes, (self.live + on_tile * in_use).max(initial=0))
        if visiting := self.visiting_bytes:  # the update follows the last step
            moving[-1], peak = max(moving[-1], visiting * imbalance / tiles), max(peak, visiting)
        repeats = [2 if self._recomputes and not step.is_backward else 1 for step in self.steps]
        products = (
            k for step in self.steps for k in distinct(step.kernels) if isinstance(k, Product)
        )
        above_code = model.target.code_region_bytes
        ends = [above_code + model.of(k).temporary_bytes * _INTERLEAVED_SHARE for k in products]
        # Even the smallest kernels that exchange data are measured to reach a second element.
        ends += [MEMORY_ELEMENT_BYTES + cost.temporary_bytes for cost in costs if cost.exchange]
        copies = [Map("Copy", b.size // 4, 2 * b.size) for b in self.state if b.is_replaced]
        cycles = sum(cost.cycles * count for cost, count in zip(costs, repeats, strict=True))
        return Estimate(
            costs,
            always * imbalance / tiles + moving,
            code,
            peak - self.arena_bytes,
            always + peak,
            cycles + model.of_all(copies).cycles,
            max(ends, default=0),
        )
