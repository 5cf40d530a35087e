"""A source model with the user's choices, from which executables are built."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from ipu_bridge import arguments, frontends
from ipu_bridge.dialect.values import Array, Dims
from ipu_bridge.errors import OptionError
from ipu_bridge.executable.executable import Executable
from ipu_bridge.executable.signature import Shapes, Signature, TensorSpec
from ipu_bridge.inspection import check
from ipu_bridge.inspection.auto_precision import layers_to_keep
from ipu_bridge.lowering.pipeline import lower
from ipu_bridge.lowering.specialize import chosen_outputs, host_dtype
from ipu_bridge.options import Options
from ipu_bridge.planner.plan import Plan, largest_weight
from ipu_bridge.planner.text import warning
from ipu_bridge.runtime.devices import SIMULATOR, Device
from ipu_bridge.runtime.layers import LayerProgram
from ipu_bridge.tensors import to_iarray

MAX_BATCH = 2**16
_log = logging.getLogger("ipu_bridge")


class Compilation:
    def __init__(
        self,
        source: Any,
        options: Options,
        input_shapes: Any = None,
        example_inputs: Any = None,
        constant_inputs: Any = None,
    ) -> None:
        if example_inputs is not None and input_shapes:
            raise OptionError("Give input_shapes or example_inputs, not both.")
        self.options = options
        self.source = frontends.read(source, example_inputs, input_shapes, options.outputs)
        declared = {
            v.name or "": replace(arguments.declared_spec(v), dtype=host_dtype(v, "input"))
            for v in self.source.graph.inputs
        }
        self.constants = arguments.constant_values(declared, constant_inputs)
        self.inputs = {name: spec for name, spec in declared.items() if name not in self.constants}
        self._free_batch = {
            n for n, s in self.inputs.items() if not isinstance((s.shape or (None,))[0], int)
        }
        self._examples: dict[str, Array] = {}
        if frontends.is_live(source):  # it was captured at the shapes given
            self._examples = arguments.tensors_by_name("example_inputs", declared, example_inputs)
        else:
            self.inputs = arguments.with_shapes("input_shapes", self.inputs, input_shapes)
            self.use_examples(example_inputs)

    def use_examples(self, given: Any, option: str = "example_inputs") -> None:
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
        if not executable.report.fits:
            _log.warning("%s", warning(executable.report))
        return executable

    def settle_precision(self) -> None:
        """Replace "auto" by "fp16" with the layers that the examples show to need float32."""
        options = self.options
        if options.precision != "auto":
            return
        sample = list(map(to_iarray, self._sample('precision="auto"').values()))
        shapes = tuple(array.shape() for array in sample)

        def with_kept(names: Any) -> Options:
            return replace(options, precision="fp16", keep_fp32=(*options.keep_fp32, *names))

        full = self.lowered(shapes, replace(options, precision="fp32"))
        kept = layers_to_keep(
            full, lambda names: self.lowered(shapes, with_kept(names)), sample, options.tolerance
        )
        _log.info("Keeping %d of %d layers in float32: %s", len(kept), len(full.layers), kept)
        self.options = with_kept(kept)

    def largest_batch(self) -> int:
        """The largest size of the inputs' first axis that is estimated to fit; 0 if none does."""
        shapes = {name: spec.shape for name, spec in self.inputs.items() if spec.shape != ()}
        batched = [name for name in shapes if name in self._free_batch]
        if not batched:
            raise OptionError("No input has a free first dimension, so the batch cannot change.")

        def shapes_for(batch: int) -> Shapes:
            self.inputs |= {
                n: replace(self.inputs[n], shape=(batch, *(shapes[n] or ())[1:])) for n in batched
            }
            return self.required_shapes()

        self.settle_precision()
        # "auto" would go on adding IPUs, so hold on to the number that one sample needs.
        least = self.lowered(shapes_for(1), self.options).report
        self.options = replace(self.options, num_ipus=least.num_ipus)

        def fits(batch: int) -> bool:
            return self.lowered(shapes_for(batch), self.options).report.fits

        low, high = int(least.fits), 1 + least.fits
        while low and high <= MAX_BATCH and fits(high):
            low, high = high, high * 4
        low += bisect.bisect(
            range(low + 1, min(high, MAX_BATCH + 1)), False, key=lambda n: not fits(n)
        )
        shapes_for(max(low, 1))
        return low

    def required_shapes(self) -> Shapes:
        if self.static_shapes is None:
            free = [spec for spec in self.inputs.values() if not spec.is_static]
            wanted = " ".join(f"--shape {spec.name}=..." for spec in free)
            raise OptionError(
                f"Inputs have free dimensions: {', '.join(map(str, free))}. Add {wanted}"
            )
        return self.static_shapes

    def check(self, device: Device) -> tuple[list[check.Comparison], str]:
        """Each layer's error on the examples, and what it was compared with."""
        feeds = self._sample("The check")
        sample = list(map(to_iarray, feeds.values()))
        shapes = tuple(array.shape() for array in sample)
        _, got = LayerProgram(self.build(shapes), device).run(sample)
        reference = "the source model, run by ONNX Runtime"
        names = [layer.tensor for layer in got]
        expected = check.source_tensors(self.source, {**feeds, **self.constants}, names)
        if expected is None:
            reference = "the simulator in float32, since ONNX Runtime cannot run the source model"
            full = self.lowered(shapes, replace(self.options, precision="fp32"))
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

    def lowered(self, shapes: Shapes, options: Options) -> Executable:
        by_name = dict(zip(self.inputs, shapes, strict=True))
        lowered = lower(
            self.source, by_name, self.constants, options, None, largest_weight(options)
        )
        logging.getLogger("ipu_bridge.progress").debug("planning")
        plan = Plan(lowered.model.graph, options)
        plan.place()
        ports = (tuple(TensorSpec(*p) for p in side) for side in (lowered.inputs, lowered.outputs))
        return Executable(lowered.model, Signature(*ports), options, lowered.layers, plan.report())
