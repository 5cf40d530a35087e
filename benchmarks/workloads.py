"""Rebuild the workload of a published measurement as a graph, and ask the planner about it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import architectures
import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.backward import differentiate
from ipu_bridge.autodiff.losses import CROSS_ENTROPY, Loss
from ipu_bridge.base.options import Options
from ipu_bridge.dialect.values import dims, dtype, is_trainable, new_value
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.lowering.training import Training
from ipu_bridge.planner.constants import Constants, fitted_constants
from ipu_bridge.planner.plan import Plan, largest_weight
from ipu_bridge.planner.stages import TrainingLoad
from ipu_bridge.planner.streaming import with_io_tiles
from ipu_bridge.planner.transfers import Streams

Record = Mapping[str, Any]
# The benchmarks of other operators were run without vertex code, so their memory leaves it out.
_COMPILES_VERTICES = ("Conv", "ConvTranspose", "Gemm", "Gather")
_USUAL_IO_TILES = 32
_STATE_TENSORS = {"sgd": 0, "sgd-momentum": 1, "lars": 1}  # the adaptive optimizers have two


def _without_nulls(record: Record) -> Record:
    return {
        key: _without_nulls(value) if isinstance(value, Mapping) else value
        for key, value in record.items()
        if value is not None
    }


class Workload:
    def __init__(self, record: Record) -> None:
        record = {"dtype": "float16", "target": "mk2", **_without_nulls(record)}
        if "id" not in record:
            raise architectures.Unbuildable("it has no id")
        if record["dtype"] not in ("float16", "float32"):
            raise architectures.Unbuildable(record["dtype"])
        self.record, self._given = record, record.get("options", {})
        self._is_model = "op" not in record
        self._io_tiles = 0
        source, starts = self._source()
        options, phase = self._options(starts), record.get("phase", "inference")
        shapes = {value.name or "": dims(value) for value in source.graph.inputs}
        if phase == "inference":
            graph = lower(source, shapes, {}, options, None, largest_weight(options)).model.graph
            self.plan, self._streams = Plan(graph, options), Streams.of(graph, {})
            overlaps = self._given.get("host_io") == "overlapped"
            self._io_tiles = self._given.get("io_tiles", _USUAL_IO_TILES if overlaps else 0)
            return
        variables = [
            name
            for name, v in source.graph.initializers.items()
            if v.const_value.dtype.is_floating_point()
        ]
        loss = Loss(CROSS_ENTROPY) if self._is_model else None
        graph = lower(
            source, shapes, {}, options, Training(variables, loss, master_weights=False)
        ).model.graph
        wanted = [v for v in graph.initializers.values() if is_trainable(v) and phase != "fwd+bwd"]
        to_inputs = "bwd" in phase or (phase == "training" and not self._is_model)
        wanted += [v for v in graph.inputs if to_inputs and dtype(v).kind == "f"]
        seeds = {y: new_value(dtype(y), dims(y), "gradient") for y in graph.outputs}
        load = TrainingLoad(
            _STATE_TENSORS.get(self._given.get("optimizer", "sgd").lower(), 2),
            self._given.get("gradient_accumulation", 1),
            bool(self._given.get("recompute")),
            not self._given.get("optimizer_state_offchip"),
            shares_state=True,  # Graphcore's own runs split it between the replicas
        )
        self.plan = Plan(graph, options, differentiate(graph, seeds, wanted), load)

    def _source(self) -> tuple[ir.Model, list[str]]:
        record = self.record
        if self._is_model:
            return architectures.build(
                record["model"],
                record.get("batch", 1),
                record["dtype"],
                self._given.get("input_dtype"),
                has_matrices=record.get("phase", "inference") != "inference",
            )
        net, op = architectures.Network(record["dtype"], opset=12), record["op"]
        operands = op["inputs"]
        # With nothing but weights, the node would be computed before it reached the device.
        has_input = any(given.get("role") != "weight" for given in operands)
        inputs = [
            None
            if not given.get("name", True)
            else net.weight(*given["shape"], dtype=given.get("dtype"))
            if given.get("role") == "weight" and (has_input or index)
            else net.input(given["shape"], given.get("dtype"))
            for index, given in enumerate(operands)
        ]
        attrs = {name: value for name, value in op.get("attrs", {}).items() if value != []}
        results = len(attrs.get("split", ())) or (2 if op["type"] == "TopK" else 1)
        node = ir.node(op["type"], inputs, attrs, num_outputs=results, name=op["type"])
        net.graph.append(node)
        return net.model(*node.outputs), []

    def _options(self, layer_starts: list[str]) -> Options:
        record, given = self.record, self._given
        replicas = given.get("replicas", 1)
        # The whole-model figures come from tuned deployments, which use half partials.
        partials = record.get("partials", "float16" if self._is_model else "float32")
        ends = list(itertools.accumulate(given.get("layers_per_ipu", ())))[:-1]
        layers = [end for end in dict.fromkeys(ends) if end < len(layer_starts)]
        ipus = max(1, record.get("num_ipus", 1) // replicas)
        is_inference = record.get("phase", "inference") == "inference"
        return Options(
            target=record["target"],
            num_ipus="auto" if layers else ipus,
            split_at=tuple(layer_starts[end] for end in layers),
            replicas=replicas,
            batches_per_step=given.get("device_iterations", 128 if self._is_model else 1)
            if is_inference
            else 1,
            partials="half" if partials == "float16" else "float",
            available_memory_proportion=max(
                0.01, statistics.fmean(np.ravel(given.get("available_memory_proportion", 0.6)))
            ),
        )

    def predict(self, constants: Constants | None = None) -> dict[str, Any]:
        """Under the keys that records use for their figures."""
        constants = constants or fitted_constants()
        if not self._is_model and self.record["op"]["type"] not in _COMPILES_VERTICES:
            constants = constants._replace(code_per_kind=0, code_per_product_kind=0)
        if not self._is_model:  # an operator alone gets its operands as it wants them
            constants = constants._replace(relayout=0, head_relayout=0)
        if self._given.get("fused_attention"):  # PopRT's own operator, which lays the heads out
            constants = constants._replace(head_relayout=0)
        report = self.plan.report(constants)
        batches = self.plan.options.batches_per_step
        if self._io_tiles and report.num_ipus == 1:
            report = with_io_tiles(report, self._streams, batches, self._io_tiles)
        has_transfers = self._is_model and self._given.get("host_io") != "none"
        if report.device_s and not has_transfers:  # a view takes no time on the device
            report = replace(report, host_s=0.0)
        seconds = report.latency_s
        return {
            "cycles": report.cycles,
            "total_memory_bytes": report.memory_bytes,
            "max_tile_bytes": report.peak_tile_bytes
            if self._is_model
            else report.ipus[0].tile_bytes_with_gaps,
            "fits": report.fits,
            "borderline": report.borderline,
            "kind": report.error_group,
            "throughput": report.throughput,
            "throughput_range": report.throughput_range,
            "latency_ms": seconds / batches * 1e3 * (report.num_ipus if report.pipelined else 1),
            "code_bytes": sum(ipu.code_bytes for ipu in report.ipus),
            **({} if report.fits else {"oom_tile_bytes": report.peak_tile_bytes}),
        }
