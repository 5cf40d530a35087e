"""Plan a lowered graph: schedule it, shard it, write the placement into it, and report."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.autodiff.backward import Backward
from ipu_bridge.base.options import Options
from ipu_bridge.dialect.loops import bodies_in
from ipu_bridge.dialect.operators import PRODUCTS
from ipu_bridge.dialect.values import dims, origins
from ipu_bridge.planner.affinity import repeat_shared_constants
from ipu_bridge.planner.constants import Constants, fitted_constants, measured_errors
from ipu_bridge.planner.costs import CostModel
from ipu_bridge.planner.kernels import Map, Reduction
from ipu_bridge.planner.model_kinds import model_kind
from ipu_bridge.planner.products import Machine
from ipu_bridge.planner.proportions import POPLARS_DEFAULT, Proportions
from ipu_bridge.planner.report import IpuEstimate, LayerEstimate, Report, TensorEstimate
from ipu_bridge.planner.schedule import schedule
from ipu_bridge.planner.sharding import Sharding
from ipu_bridge.planner.stages import Estimate, Stage, TrainingLoad
from ipu_bridge.planner.steps import Buffer, Steps
from ipu_bridge.planner.targets import TARGETS
from ipu_bridge.planner.transfers import Streams, host_seconds

_LARGEST_SHOWN = 5
_LEAST_SPLIT = 0.1  # of an IPU; a smaller weight is not what keeps a model from fitting


def largest_weight(options: Options) -> int | None:
    """The bytes above which lowering splits a weight, so that an IPU has room to use it."""
    is_alone = 1 in (options.ipus_asked_for, options.most_ipus)
    return None if is_alone else int(0.7 * TARGETS[options.target].memory_bytes)


def finer_split(report: Report, limit: int | None) -> int | None:
    """A lower limit than this one, if a weight takes much of an IPU that is too full.

    A product needs room for its result and its temporaries too, which only a plan shows.
    """
    if limit is None or report.fits:
        return None
    memory = TARGETS[report.target].memory_bytes
    too_full = {i for i, ipu in enumerate(report.ipus) if ipu.peak_tile_bytes > report.tile_bytes}
    read = max((layer.weight_bytes for layer in report.layers if layer.ipu in too_full), default=0)
    weights = (t.size for t in report.largest_tensors if t.kind == "weight")
    largest = max((size for size in weights if size <= min(read, limit)), default=0)
    # No piece is small enough if one activation alone is too large.
    has_room = all(t.size < memory for t in report.largest_tensors if t.kind != "weight")
    return int(0.9 * largest) if has_room and largest > _LEAST_SPLIT * memory else None


class Plan:
    """The order of a graph's nodes, the IPU that each runs on, and the estimates that follow.

    `state` maps a graph input to the graph output that replaces it after each micro-batch. Such a
    pair stays on the device.
    """

    def __init__(
        self,
        graph: ir.Graph,
        options: Options,
        backward: Backward | None = None,
        load: TrainingLoad | None = None,
        state: Mapping[ir.Value, ir.Value] | None = None,
    ) -> None:
        self._state = dict(state or {})
        self._graph, self.options, self._load = graph, options, load
        self._machine = Machine(
            TARGETS[options.target], options.partials == "half", POPLARS_DEFAULT
        )
        self._proportions = Proportions(
            options.available_memory_proportion, self._machine, fitted_constants()
        )
        steps = Steps(graph, backward, self._state)
        if backward is None:  # a backward pass mirrors the graph's order, which must then stay
            steps.forward = schedule(steps.forward, steps.outputs)
        self._in_flight = load.accumulation if load else options.batches_per_step
        # With state, a micro-batch cannot start before the previous one has ended.
        may_pipeline = options.pipelining and self._in_flight > 1 and not self._state
        sharding = Sharding(steps, self._proportions, load, may_pipeline)
        if options.split_at:
            cuts = sharding.cuts_before(options.split_at)
            self.stages = sharding.stages(cuts)
        else:
            cuts, self.stages = sharding.choose(options.ipus_asked_for, options.most_ipus)
        self._shares = self._proportions.choose(self.stages)
        self._ipus = sharding.ipus(cuts)
        # PopART needs a micro-batch for every stage, and training adds the backward stages.
        depth = 2 * len(self.stages) - 1 if load else len(self.stages)
        self._depth = depth if may_pipeline and 1 < depth <= self._in_flight else 1
        self._handovers = sharding.link_cycles(cuts, self.stages)

    def place(self) -> None:
        """Write the plan as PopART's node attributes, with the nodes in the planned order."""
        order, ipus = list(self._ipus), list(self._ipus.values())
        only_forwards = ipus == sorted(ipus)  # as the data in a pipeline goes
        for node, ipu in self._ipus.items():
            for each in (node, *(inner for body in bodies_in(node) for inner in body)):
                self._annotate(each, ipu, only_forwards)
        if order != list(self._graph):
            self._graph.extend(order)  # a node that is already in the graph moves
        if len(self.stages) > 1 and self._load is None:
            repeat_shared_constants(self._graph, self._ipus)

    def _annotate(self, node: ir.Node, ipu: int, with_stage: bool) -> None:
        options = self.options
        if len(self.stages) > 1:
            node.attributes.add(ir.AttrInt64("__ipu_number", ipu))
            if with_stage:
                node.attributes.add(ir.AttrInt64("__pipeline_stage", ipu))
        if node.op_type in PRODUCTS:
            if options.partials != Options.partials:
                node.attributes.add(ir.AttrString("__partials_type", options.partials))
            if (share := self._shares[ipu]) != POPLARS_DEFAULT:
                node.attributes.add(ir.AttrFloat32("__available_memory", share))

    def report(self, constants: Constants | None = None) -> Report:
        proportions = self._proportions
        if constants:
            proportions = Proportions(POPLARS_DEFAULT, self._machine, constants)
        models = list(map(proportions.model, self._shares))
        model = models[0]  # for what no proportion changes
        options, target, graph = self.options, model.target, self._graph
        estimates = list(map(Stage.estimate, self.stages, models))
        cycles = [
            e.cycles + handover for e, handover in zip(estimates, self._handovers, strict=True)
        ]
        micro_batches = options.batches_per_step * (self._load.accumulation if self._load else 1)
        count = self._in_flight
        busy = (count + self._depth - 1) * max(cycles) if self._depth > 1 else count * sum(cycles)
        device_s = (busy / target.hertz + self._update_seconds(model)) * micro_batches / count
        device_s *= model.constants.training if self._load else 1
        inputs = [value for value in graph.inputs if value not in self._state]
        returned = self._load.returned_bytes if self._load else 0
        streams = Streams.of(graph, self._state, returned)
        rows = next((dims(value)[0] for value in inputs if dims(value)), 1)
        report = Report(
            target=target.name,
            tile_bytes=target.tile_bytes,
            replicas=options.replicas,
            pipelined=self._depth > 1,
            is_training=self._load is not None,
            samples_per_step=rows * micro_batches * options.replicas,
            cycles=round(sum(cycles)),
            device_s=device_s,
            host_s=host_seconds(streams, micro_batches, device_s, target, model.constants),
            ipus=tuple(map(_ipu, self.stages, estimates, cycles, self._shares)),
            layers=tuple(_layers(self.stages, estimates)),
            largest_tensors=_largest(self.stages),
            errors=measured_errors(),
            model_kind=model_kind(step for stage in self.stages for step in stage.steps),
            transfer_bytes=streams.total_bytes * micro_batches,
        )
        load = self._load
        if load and load.state_tensors and load.state_on_chip and not report.fits:
            lighter = [stage.offloaded() for stage in self.stages]
            models = list(map(proportions.model, self._proportions.choose(lighter)))
            peaks = (each.tile_bytes.max() for each in map(Stage.estimate, lighter, models))
            return replace(report, offloaded_tile_bytes=math.ceil(max(peaks)))
        return report

    def _update_seconds(self, model: CostModel) -> float:
        """The time to sum the gradients around a ring of replicas and to run the optimizer.

        Offloaded state moves at the rate of the host's link, and nothing overlaps with it.
        """
        load, target, replicas = self._load, model.target, self.options.replicas
        if load is None:
            return 0.0
        size = max(stage.trainable_bytes for stage in self.stages)
        accumulators = 1 if load.accumulation > 1 else 0
        passes = 3 * (load.state_tensors + accumulators)
        cycles = model.of(Map("Update", size // 4, size * passes, 1)).cycles if size * passes else 0
        if load.takes_norms:
            cycles += max(model.of_all(_norms(stage)).cycles for stage in self.stages)
        ring = 2 * (replicas - 1) * (size / replicas / target.link_bytes_per_second)
        hops = 2 * (replicas - 1) * 2 * model.constants.phase
        off_chip = 0 if load.state_on_chip else 2 * size * load.state_tensors  # in, and out again
        streaming = off_chip / target.host_bytes_per_second / (replicas if load.shares_state else 1)
        return (cycles + hops) / target.hertz + ring + streaming


def _norms(stage: Stage) -> list[Reduction]:
    """Two for each trained weight."""
    sizes = (buffer.size // 4 for buffer in stage.weights if buffer.is_trainable)
    return 2 * [Reduction(elements, 1, 4) for elements in sizes]


def _ipu(stage: Stage, estimate: Estimate, cycles: float, share: float) -> IpuEstimate:
    return IpuEstimate(
        cycles=round(cycles),
        weight_bytes=stage.weight_bytes,
        optimizer_bytes=stage.optimizer_bytes,
        stash_bytes=round(stage.stash_bytes),
        code_bytes=round(estimate.code_bytes),
        activation_bytes=round(stage.arena_bytes),
        temporary_bytes=round(estimate.temporary_bytes),
        memory_bytes=round(estimate.total_bytes),
        peak_tile_bytes=math.ceil(estimate.tile_bytes.max(initial=0)),
        tile_bytes_with_gaps=math.ceil(estimate.tile_bytes.max(initial=estimate.gaps_end)),
        state_bytes=stage.state_bytes,
        memory_proportion=share,
    )


def _layers(stages: Sequence[Stage], estimates: Sequence[Estimate]) -> list[LayerEstimate]:
    """A row for each run of neighbouring steps that come from one source layer."""
    rows: list[LayerEstimate] = []
    for ipu, (stage, estimate) in enumerate(zip(stages, estimates, strict=True)):
        for step, cost, tile in zip(
            stage.steps, estimate.costs, estimate.tile_bytes.tolist(), strict=True
        ):
            if not step.kernels:
                continue
            key = (*origins(step.node)[0], "backward" if step.is_backward else "forward", ipu)
            weights = 0 if step.is_backward else sum(b.size for b in step.reads if b.is_weight)
            sums = (round(cost.compute), round(cost.exchange), round(cost.sync), weights)
            if rows and rows[-1][:4] == key:
                before = rows.pop()
                sums = tuple(a + b for a, b in zip(sums, before[4:8], strict=True))  # type: ignore[assignment]
                tile = max(tile, before.tile_bytes)
            rows.append(LayerEstimate(*key, *sums, math.ceil(tile)))
    return rows


def _largest(stages: Sequence[Stage]) -> tuple[TensorEstimate, ...]:
    first_held: dict[Buffer, int] = {}
    for ipu, stage in enumerate(stages):
        for buffer in (*stage.weights, *stage.state, *(s.buffers[0] for s in stage.lifetimes)):
            first_held.setdefault(buffer, ipu)
    state = {buffer for stage in stages for buffer in stage.state}

    def kind(buffer: Buffer) -> str:
        if buffer in state:
            return "state"
        return "weight" if buffer.is_weight else "activation"

    tensors = sorted(first_held.items(), key=lambda pair: -pair[0].size)
    return tuple(
        TensorEstimate(b.name, kind(b), b.size, ipu) for b, ipu in tensors[:_LARGEST_SHOWN]
    )
