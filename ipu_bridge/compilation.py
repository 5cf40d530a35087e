"""A source model with the user's choices, from which executables are built."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from ipu_bridge.base.collector import collection_paused
from ipu_bridge.base.dtypes import Array, Dims
from ipu_bridge.base.options import Options
from ipu_bridge.base.tensors import to_iarray
from ipu_bridge.dialect import marks
from ipu_bridge.errors import CompileError, OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.frontends import reading
from ipu_bridge.frontends.byte_inputs import take_bytes
from ipu_bridge.frontends.preprocess import by_input
from ipu_bridge.inspection import check
from ipu_bridge.inspection.auto_precision import layers_to_keep
from ipu_bridge.interface import arguments
from ipu_bridge.interface.signature import Shapes, Signature, TensorSpec
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.lowering.specialize import chosen_outputs, host_dtype, specialize
from ipu_bridge.planner.largest_batch import largest_batch
from ipu_bridge.planner.plan import Plan, largest_weight
from ipu_bridge.planner.report import Report
from ipu_bridge.planner.report.text import warning
from ipu_bridge.runtime.batching import with_batch_axes
from ipu_bridge.runtime.devices import SIMULATOR, Device
from ipu_bridge.runtime.layers import LayerProgram

_log = logging.getLogger("ipu_bridge")


class Compilation:
    def __init__(
        self,
        source: Any,
        options: Options,
        input_shapes: Any = None,
        example_inputs: Any = None,
        constant_inputs: Any = None,
        preprocess: Any = None,
    ) -> None:
        if example_inputs is not None and input_shapes:
            raise OptionError("Give input_shapes or example_inputs, not both.")
        self.options = options
        if example_inputs is None and not input_shapes:
            example_inputs = reading.default_examples(source)
        if options.batch_size and reading.is_live(source):  # it is captured at one shape
            input_shapes = arguments.shapes_with_rows(input_shapes, options.batch_size)
            example_inputs = arguments.tensors_with_rows(example_inputs, options.batch_size)
        self.source = reading.read(source, example_inputs, input_shapes, options.outputs)
        graph = self.source.graph
        floats = [v.name or "" for v in graph.inputs if host_dtype(v, "input").kind not in "biu"]
        defaults = {
            v.name or "": marks.DEFAULT_BATCH.get(v) or 1
            for v in graph.inputs
            if marks.DEFAULT_BATCH.is_on(v)
        }
        for name, steps in (as_bytes := by_input(preprocess, floats)).items():
            take_bytes(graph, name, steps)
        declared = {
            v.name or "": replace(arguments.declared_spec(v), dtype=host_dtype(v, "input"))
            for v in graph.inputs
        }
        self.constants = arguments.constant_values(declared, constant_inputs)
        self.declared = {
            name: spec for name, spec in declared.items() if name not in self.constants
        }
        self.inputs = dict(self.declared)
        self._examples: dict[str, Array] = {}
        if not reading.is_live(source):
            if rows := options.batch_size:  # first, so that a fixed batch is blamed, not the shapes
                self.inputs = {n: arguments.spec_with_rows(s, rows) for n, s in self.inputs.items()}
            input_shapes = arguments.shapes_with_rows(input_shapes, options.batch_size)
            self.inputs = arguments.with_shapes("input_shapes", self.inputs, input_shapes)
            self.use_examples(example_inputs)
        elif not as_bytes:  # otherwise the examples are of what the conversion gives
            self._examples = arguments.tensors_by_name("example_inputs", declared, example_inputs)
        if options.batch_size and not self.inputs:
            raise OptionError("The model has no inputs to take rows from. Leave out batch_size.")
        for name, spec in self.inputs.items():
            if options.batch_size or (name in defaults and not spec.is_static):
                self.inputs[name] = arguments.spec_with_rows(
                    spec, options.batch_size or defaults[name]
                )

    def use_examples(self, given: Any, option: str = "example_inputs") -> None:
        given = arguments.tensors_with_rows(given, self.options.batch_size)
        self._examples = arguments.tensors_by_name(option, self.inputs, given)
        shapes = {name: array.shape for name, array in self._examples.items()}
        self.inputs = arguments.with_shapes(option, self.inputs, shapes)

    @property
    def static_shapes(self) -> Shapes | None:
        specs = self.inputs.values()
        return (
            tuple(cast(Dims, s.shape) for s in specs) if all(s.is_static for s in specs) else None
        )

    @property
    def declared_signature(self) -> Signature:
        results = chosen_outputs(self.source.graph, self.options.outputs)
        return Signature(tuple(self.inputs.values()), tuple(map(arguments.declared_spec, results)))

    def build(self, shapes: Shapes) -> Executable:
        self.settle_precision()
        executable = self.lowered(shapes, self.options)
        if self.options.batch_size:
            executable = with_batch_axes(executable, self._outputs_for_two_rows(executable))
        if not executable.report.fits:
            _log.warning("%s", warning(executable.report))
        return executable

    def _outputs_for_two_rows(self, executable: Executable) -> tuple[TensorSpec, ...]:
        """Only if the batch is one, and that leaves in doubt which axis it is."""
        signature = executable.signature
        if self.options.batch_size != 1 or all(
            (spec.shape or ()).count(1) < 2 for spec in signature.outputs
        ):
            return ()
        shapes = {s.name: (2, *cast(Dims, s.shape)[1:]) for s in signature.inputs}
        if any(self.declared[name].mismatch(shape) for name, shape in shapes.items()):
            return ()
        try:
            ports = specialize(self.source, shapes, self.constants, self.options, None)[2]
        except CompileError:  # the model has its batch of one built in
            return ()
        return Signature.of_ports((), ports).outputs

    def settle_precision(self) -> None:
        """Replace "auto" by "fp16" with the layers that the examples show to need float32."""
        options = self.options
        if options.precision != "auto":
            return
        sample = list(map(to_iarray, self._sample('precision="auto"').values()))
        shapes = tuple(array.shape() for array in sample)

        def with_kept(names: Any) -> Options:
            return replace(options, precision="fp16", keep_fp32=(*options.keep_fp32, *names))

        full = self._for_one_micro_batch(shapes, replace(options, precision="fp32"))
        kept = layers_to_keep(
            full,
            lambda names: self._for_one_micro_batch(shapes, with_kept(names)),
            sample,
            options.tolerance,
        )
        _log.info("Keeping %d of %d layers in float32: %s", len(kept), len(full.layers), kept)
        self.options = with_kept(kept)

    def fix_largest_batch(self) -> int:
        """Give the inputs the largest first dimension that is estimated to fit, and return it."""
        free = [
            n
            for n, s in self.declared.items()
            if s.shape != () and not isinstance((s.shape or "?")[0], int)
        ]
        if not free:
            raise OptionError("No input has a free first dimension, so the batch cannot change.")

        def report_at(batch: int) -> Report:
            for name in free:
                self.inputs[name] = replace(
                    self.inputs[name], shape=(batch, *(self.inputs[name].shape or "??")[1:])
                )
            return self.lowered(self.required_shapes(), self.options).report

        self.settle_precision()
        # "auto" would go on adding IPUs, so hold on to the number that one sample needs.
        self.options = replace(self.options, num_ipus=report_at(1).num_ipus)
        batch = largest_batch(lambda batch: report_at(batch).fits)
        report_at(max(batch, 1))
        return batch

    def required_shapes(self) -> Shapes:
        self.declared_signature.require_static_inputs()
        return cast(Shapes, self.static_shapes)

    def check(self, device: Device) -> tuple[list[check.Comparison], str]:
        """Each layer's error on the examples, and what it was compared with."""
        feeds = self._sample("The check")
        sample = list(map(to_iarray, feeds.values()))
        shapes = tuple(array.shape() for array in sample)
        self.settle_precision()
        _, got = LayerProgram(self._for_one_micro_batch(shapes, self.options), device).run(sample)
        reference = "the source model, run by ONNX Runtime"
        names = [layer.tensor for layer in got]
        expected = check.source_tensors(self.source, {**feeds, **self.constants}, names)
        if expected is None:
            reference = "the simulator in float32, since ONNX Runtime cannot run the source model"
            full = self._for_one_micro_batch(shapes, replace(self.options, precision="fp32"))
            _, layers = LayerProgram(full, SIMULATOR).run(sample)
            expected = {layer.tensor: array for layer, array in layers.items()}
        return check.compare(got, expected, self.options.tolerance), reference

    def _sample(self, purpose: str) -> Mapping[str, Array]:
        if missing := [name for name in self.inputs if name not in self._examples]:
            raise OptionError(
                f"{purpose} needs real sample values of {missing}: give example_inputs, or "
                "--input to the command."
            )
        return {name: self._examples[name] for name in self.inputs}

    def _for_one_micro_batch(self, shapes: Shapes, options: Options) -> Executable:
        return self.lowered(shapes, replace(options, batches_per_step=1, replicas=1))

    @collection_paused()
    def lowered(self, shapes: Shapes, options: Options) -> Executable:
        by_name = dict(zip(self.inputs, shapes, strict=True))
        lowered = lower(
            self.source, by_name, self.constants, options, None, largest_weight(options)
        )
        logging.getLogger("ipu_bridge.progress").debug("planning")
        plan = Plan(lowered.model.graph, options)
        plan.place()
        signature = Signature.of_ports(lowered.inputs, lowered.outputs)
        return Executable(lowered.model, signature, options, lowered.layers, plan.report())
