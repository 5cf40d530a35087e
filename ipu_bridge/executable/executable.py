"""An executable: named tensors, and entries that share them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ipu_bridge.autodiff.recipe import Gradients
from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.buckets import Cut
from ipu_bridge.interface.convention import Convention
from ipu_bridge.interface.signature import Shapes, Signature
from ipu_bridge.planner.report import Report

# The entries of a model and of a trainer.
MAIN, TRAIN, EVALUATE = "main", "train", "evaluate"
# Two variables of a trainer that stay on the host: its count of updates, and Dropout's seed.
STEPS, SEED = "steps", "seed"


def weight_variable(name: str, moment: int = 0) -> str:
    """The variable for a trained tensor of the source, or for one of its moments."""
    return f"moment{moment}/{name}" if moment else f"weight/{name}"


def buffer_variable(name: str) -> str:
    """The variable for a buffer that a trained model's forward updates."""
    return f"buffer/{name}"


@dataclass(frozen=True)
class Placement:
    """The IPUs that a graph was planned for, and how a step uses them."""

    target: str
    ipus: int  # of one replica
    replicas: int
    batches_per_step: int
    pipelined: bool
    partials: str
    io_tiles: int = 0  # with any, they stream one micro-batch while the other tiles compute another
    buffering_depth: int = 1  # the micro-batches that the host holds ready for each stream
    fast_streams: bool = False  # the IPUs have room to put results in the host's order


@dataclass(frozen=True, eq=False)
class Segment:
    """One graph in the dialect, with the host's view of its ports.

    The graph's inputs and outputs are those of `ports` that are not empty, in order. After them
    come one input and one output for each variable in `state`.
    """

    model: ir.Model
    ports: Signature
    placement: Placement
    state: tuple[str, ...] = ()
    gradients: Gradients | None = None  # if a step trains

    @property
    def micro_batches(self) -> int:
        """The micro-batches of one step, over all replicas."""
        accumulation = self.gradients.recipe.accumulation if self.gradients else 1
        return self.placement.batches_per_step * self.placement.replicas * accumulation

    @property
    def streamed_inputs(self) -> list[ir.Value]:
        inputs = list(self.model.graph.inputs)
        return inputs[: len(inputs) - len(self.state)]

    @property
    def streamed_outputs(self) -> list[ir.Value]:
        outputs = list(self.model.graph.outputs)
        return outputs[: len(outputs) - len(self.state)]

    @property
    def carried(self) -> dict[str, tuple[ir.Value, ir.Value]]:
        """For each state variable, the input that reads it and the output that replaces it."""
        graph, first = self.model.graph, -len(self.state)
        pairs = zip(graph.inputs[first:], graph.outputs[first:], strict=False)
        return dict(zip(self.state, pairs, strict=False))

    @property
    def trained(self) -> dict[str, ir.Value]:
        """The initializers whose values are variables, by their names in the source."""
        values = self.model.graph.initializers.values()
        return {name: value for value in values if (name := marks.TRAINABLE.get(value))}


@dataclass(frozen=True, eq=False)
class HostSegment:
    """Part of the source model, which ONNX Runtime runs as it is. Its shapes may be free."""

    model: ir.Model
    ports: Signature
    micro_batches: int


@dataclass(frozen=True, eq=False)
class RowSegment:
    """Work for the device on a tensor whose number of rows depends on the data."""

    ports: Signature
    variants: tuple[Variant, ...]  # for each bucket of rows, the smallest first


AnySegment = Segment | HostSegment | RowSegment


@dataclass(frozen=True, eq=False)
class Variant:
    """An entry compiled for one set of shapes."""

    signature: Signature  # of one micro-batch; only an output of the host can have a free shape
    segments: tuple[AnySegment, ...]  # in the order that they run, joined by name
    report: Report
    layers: tuple[Layer, ...] = ()
    cuts: tuple[Cut, ...] = ()  # in training, those of the output that the loss is taken of

    @property
    def device_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if isinstance(segment, Segment)]

    @property
    def device_nodes(self) -> list[ir.Node]:
        return [node for segment in self.device_segments for node in segment.model.graph]

    @property
    def uses_host(self) -> bool:
        return not all(isinstance(segment, Segment) for segment in self.segments)


@dataclass(frozen=True)
class Entry:
    """One way to call an executable."""

    signature: Signature  # what differs between calls is free
    batching: Batching
    variants: tuple[Variant, ...] = ()
    convention: Convention = field(default_factory=Convention)

    @property
    def by_shapes(self) -> dict[Shapes, Variant]:
        return {variant.signature.input_shapes: variant for variant in self.variants}


@dataclass(frozen=True)
class Executable:
    """What compiling gives and a file holds.

    Its constants are the graphs' initializers. Equal ones are one array in memory, and are
    stored once. Its variables last from call to call: state, or trained weights and their moments.
    """

    entries: Mapping[str, Entry]
    options: Mapping[str, Any]  # a record of what it was compiled with
    variables: Mapping[str, Array] = field(default_factory=dict)  # with their first values
