"""Compile the stages of a divided graph, each as a segment."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx_ir as ir

from ipu_bridge.base.dtypes import Dims
from ipu_bridge.compiler.host.analysis import Analysis
from ipu_bridge.compiler.host.graphs import for_onnx_runtime, opened, part_of
from ipu_bridge.compiler.host.row_regions import RowRegion, row_regions
from ipu_bridge.compiler.host.stages import Division, Stage
from ipu_bridge.compiler.request import Request, make_request
from ipu_bridge.dialect.values import source_origins
from ipu_bridge.errors import CompileError, Refusal
from ipu_bridge.executable.constants import ConstantPool
from ipu_bridge.executable.executable import AnySegment, HostSegment, RowSegment, Variant
from ipu_bridge.frontends.source import Source, declared_spec
from ipu_bridge.frontends.stored import StoredSource
from ipu_bridge.interface.signature import Signature, TensorSpec
from ipu_bridge.planner.report import HostLayer, Report
from ipu_bridge.planner.report.combining import combined

BuildVariant = Callable[[Source, Request, Mapping[str, Dims]], Variant]
_log = logging.getLogger("ipu_bridge")


class Segmenter:
    """Owns the segments of one variant while they are made. `build` compiles for the device."""

    def __init__(
        self, analysis: Analysis, request: Request, feeding: Mapping[str, str], build: BuildVariant
    ) -> None:
        self._analysis, self._request, self._feeding, self._build = (
            analysis,
            request,
            feeding,
            build,
        )
        self._segments: list[AnySegment] = []
        self._on_device: list[Variant] = []
        self._row_reports: list[Report] = []
        self._on_host: set[ir.Node] = set()

    def variant(self, division: Division) -> Variant:
        analysis, stages = self._analysis, division.stages()
        multiplying = analysis.survey.multiplying
        main = max(stages, key=lambda s: (not s.on_host, len(multiplying.intersection(s.nodes))))
        for stage in stages:
            if stage.on_host:
                self._add_host_stage(stage)
            else:
                self._add_device_stage(stage, is_main=stage is main)
        state = {*self._feeding, *self._feeding.values()}
        ports = (p for s in self._segments for p in (*s.ports.inputs, *s.ports.outputs))
        if any(port.name in state for port in ports):
            raise Refusal("a state must stay within one segment on the device", "Leave out state=.")
        if self._request.row_buckets and not self._row_reports:
            _log.warning(
                "The buckets for a size that depends on the data are not used: no layer after it "
                "treats each row of one tensor alone."
            )
        reports = [*(variant.report for variant in self._on_device), *self._row_reports]
        on_host = {
            HostLayer(*source_origins(node)[0], division.on_host[node]): None
            for node in analysis.nodes
            if node in division.on_host and node in self._on_host
        }
        report = combined(reports or [self._idle_report()], tuple(on_host))
        layers = tuple(layer for variant in self._on_device for layer in variant.layers)
        return Variant(self._signature(), tuple(self._segments), report, layers)

    def _signature(self) -> Signature:
        fixed = {*self._request.constants, *self._feeding}
        inputs = [v for v in self._analysis.model.graph.inputs if v.name not in fixed]
        outputs = [v for v in self._analysis.outputs if v.name not in self._feeding.values()]
        return Signature(tuple(map(_spec, inputs)), tuple(map(_spec, outputs)))

    def _add_device_stage(self, stage: Stage, is_main: bool) -> None:
        source = self._source(stage)
        shapes = Signature(source.inputs, ()).input_shapes
        named = {spec.name: shape for spec, shape in zip(source.inputs, shapes, strict=True)}
        results = {value.name for value in stage.outputs}
        state = {name: y for name, y in self._feeding.items() if name in named and y in results}
        split_at = self._request.options.split_at if is_main else ()
        request = self._request_for(source, stage, state=state, split_at=split_at)
        self._on_device.append(self._build(source, request, named))
        self._segments += self._on_device[-1].segments

    def _add_host_stage(self, stage: Stage) -> None:
        for found in row_regions(self._analysis.model, stage) if self._request.row_buckets else ():
            try:
                segment = self._row_segment(found)
            except CompileError:  # its rows are not independent after all
                continue
            self._add_host_segment(found.before)
            self._segments.append(segment)
            self._row_reports.append(segment.variants[-1].report)
            self._add_host_stage(found.after)
            return
        self._add_host_segment(stage)

    def _row_segment(self, found: RowRegion) -> RowSegment:
        source, pool, variants = self._source(found.region), ConstantPool(), []
        for size in self._request.row_buckets:
            request = self._request_for(
                source, found.region, batch_size=size, state={}, split_at=()
            )
            shapes = request.batching.named(request.batching.required_shapes())
            variants.append(self._build(source, replace(request, dump=None), shapes))
            pool.share(variants[-1].device_segments[0].model.graph)
        for value, spec in zip(found.region.outputs, variants[0].signature.outputs, strict=True):
            value.shape = ir.Shape(spec.with_size(spec.batch_axis, None).shape or ())
        ports = Signature(source.inputs, tuple(map(_spec, found.region.outputs)))
        return RowSegment(ports, tuple(variants))

    def _add_host_segment(self, stage: Stage) -> None:
        if not stage.outputs:
            return
        part = part_of(self._analysis.model, stage.nodes, stage.outputs)
        ports = Signature(tuple(map(_spec, part.graph.inputs)), tuple(map(_spec, stage.outputs)))
        count = self._request.options.micro_batches
        for spec in (*ports.inputs, *ports.outputs) if count > 1 else ():
            if not spec.is_static:
                raise Refusal(
                    f"the shape of {spec.name!r} is not static, so micro-batches cannot be joined",
                    "Leave out batches_per_step and replicas.",
                )
        proto = for_onnx_runtime(part)
        opened(proto)
        self._segments.append(HostSegment(ir.serde.deserialize_model(proto), ports, count))
        self._on_host.update(stage.nodes)

    def _source(self, stage: Stage) -> Source:
        return StoredSource(part_of(self._analysis.model, stage.nodes, stage.outputs))

    def _request_for(self, source: Source, stage: Stage, **changes: object) -> Request:
        """The user's request, for one stage alone on the device."""
        options, nodes, dump = self._request.options, set(stage.nodes), self._request.dump
        elsewhere, here = set[str](), set[str]()
        for origin, holders in self._analysis.survey.by_origin.items():
            (elsewhere if nodes.isdisjoint(holders) else here).update(origin)
        kept = tuple(name for name in options.keep_fp32 if name in here or name not in elsewhere)
        alone = self._request.with_options(
            outputs=(), keep_fp32=kept, buckets={}, pad_values={}, host_fallback=False, **changes
        )
        return make_request(
            source, alone.options, dump=dump and dump / f"segment{len(self._segments)}"
        )

    def _idle_report(self) -> Report:
        """The report of an empty graph, for a model that leaves nothing to the device."""
        source = self._source(empty := Stage(False, (), []))
        request = self._request_for(source, empty, state={}, split_at=())
        return self._build(source, replace(request, dump=None), {}).report


def _spec(value: ir.Value) -> TensorSpec:
    """What is no tensor, such as a sequence, has neither a shape nor a dtype."""
    if isinstance(value.type, ir.TensorType):
        return declared_spec(value)
    return TensorSpec(value.name or "", None, None)
