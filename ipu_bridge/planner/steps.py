"""A graph as steps that read and write buffers. A view shares the buffer of what it views."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.autodiff.backward import Backward, Part
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.loops import bodies_in, body_of
from ipu_bridge.dialect.operators import OPERATORS, STATIC_FLOATS, STATIC_INTS, KernelKind
from ipu_bridge.dialect.state_updates import cache_write
from ipu_bridge.dialect.values import is_trainable, operands
from ipu_bridge.planner.kernels import (
    CELLS,
    Kernel,
    Map,
    backward_kernels,
    cache_write_kernels,
    forward_kernels,
    nbytes,
    size,
)


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one tensor and of its views."""

    name: str
    size: int
    is_weight: bool = False
    is_trainable: bool = False
    is_replaced: bool = False  # it is state that a copy overwrites after each micro-batch


@dataclass(eq=False, slots=True)
class Step:
    """The kernels of one node, or of one node's gradient, and the buffers that they use."""

    node: ir.Node  # for a backward step, the forward node that it belongs to
    kernels: Sequence[Kernel]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    overwritable: Sequence[Buffer] = ()  # operands that the first result may overwrite
    is_backward: bool = False


class Steps:
    """The steps of one micro-batch, and the buffers that enter, leave and stay."""

    def __init__(
        self,
        graph: ir.Graph,
        backward: Backward | None = None,
        state: Mapping[ir.Value, ir.Value] | None = None,
    ) -> None:
        self._buffers: dict[ir.Value, Buffer] = {}
        self.inputs = [self._buffer(value) for value in graph.inputs]
        state = state or {}
        caches = {} if backward else {cache_write(old, new): old for old, new in state.items()}
        self.forward = [self._forward(node, caches.get(node)) for node in graph]
        self.outputs = [self._buffer(value) for value in graph.outputs]
        # Each buffer of state, with the buffer that holds its next value.
        self.state = {self._buffer(old): self._buffer(new) for old, new in state.items()}
        for old, new in self.state.items():
            old.is_replaced = new is not old or backward is not None
        self.backward: list[Step] = []
        if backward is not None:
            self._add_backward(backward)

    def _buffer(self, value: ir.Value) -> Buffer:
        if value not in self._buffers:
            is_weight = value.const_value is not None
            self._buffers[value] = Buffer(
                value.name or "gradient",
                nbytes(value),
                is_weight,
                is_trainable(value) and not marks.STATISTIC.is_on(value),
            )
        return self._buffers[value]

    def _read(self, values: Iterable[ir.Value]) -> list[Buffer]:
        return list(dict.fromkeys(map(self._buffer, values)))

    def _forward(self, node: ir.Node, cache: ir.Value | None) -> Step:
        """A write to a cache has its own result only while it runs. Later steps read the cache."""
        if cache is None:
            return self._step(node, node, forward_kernels(node))
        step = self._step(node, node, cache_write_kernels(node))
        self._buffers[node.outputs[0]] = self._buffer(cache)
        return step

    def _step(self, node: ir.Node, owner: ir.Node, kernels: Sequence[Kernel]) -> Step:
        operator = OPERATORS[node.op_type]
        data = _on_device(node)
        inner = (v for body in bodies_in(node) for each in body for v in _on_device(each))
        data += [value for value in inner if value.const_value is not None]
        reads, is_backward = self._read(data), node is not owner
        if not kernels:
            self._buffers.update(dict.fromkeys(node.outputs, reads[0]))
            return Step(owner, (), reads, (), (), is_backward)
        writes = self._read(node.outputs)
        if operator.kernel is KernelKind.LOOP:
            writes.append(Buffer(f"{writes[0].name} (loop body)", _body_bytes(node)))
        in_place = data if operator.in_place else []
        whole = [b for v in in_place if (b := self._buffer(v)).size == nbytes(v) == writes[0].size]
        return Step(owner, kernels, reads, writes, whole, is_backward)

    def _add_backward(self, backward: Backward) -> None:
        targets: dict[ir.Value, list[ir.Value]] = {}
        for value, gradient in backward.gradients.items():
            targets.setdefault(gradient, []).append(value)
        by_node = {step.node: step for step in self.forward}
        for part in backward.parts:
            if part.fused:
                self.backward.append(self._fused(part, by_node[part.forward], targets))
            else:
                self.backward += [
                    self._step(n, part.forward, forward_kernels(n)) for n in part.nodes
                ]
            for gradient in (value for node in part.nodes for value in node.outputs):
                for value in targets.get(gradient, ()):
                    if is_trainable(value):
                        self.backward.append(self._accumulation(part.forward, gradient, value))
                    else:
                        self.outputs.append(self._buffer(gradient))

    def _accumulation(self, owner: ir.Node, gradient: ir.Value, weight: ir.Value) -> Step:
        """Add a gradient to its weight or accumulator at once, so that it need not be kept."""
        reads = self._read([gradient, weight])
        is_already_added = reads[0].size == 0
        kernels = [] if is_already_added else [Map("Accumulate", size(weight), 3 * nbytes(weight))]
        return Step(owner, kernels, reads, (), is_backward=True)

    def _fused(self, part: Part, forward: Step, final: dict[ir.Value, list[ir.Value]]) -> Step:
        """One step for all the nodes of a gradient that the device computes in one kernel."""
        operator, inside = OPERATORS[part.forward.op_type], set(part.nodes)
        outer = (v for node in part.nodes for v in operands(node) if v.producer() not in inside)
        reads = self._read(v for v in outer if v.const_value is None or v.is_initializer())
        results = [
            value
            for node in part.nodes
            for value in node.outputs
            if value in final or not inside.issuperset(value.consumers())
        ]
        if operator.kernel is KernelKind.RECURRENT and (gates := CELLS[part.forward.op_type].saved):
            saved = Buffer(f"{forward.writes[0].name} (gates)", gates * forward.writes[0].size)
            forward.writes, reads = [*forward.writes, saved], [*reads, saved]
        kernels, writes = backward_kernels(part.forward, part.operands), self._read(results)
        is_lookup = operator.kernel is KernelKind.GATHER
        if is_lookup and any(map(is_trainable, final.get(results[0], ()))):
            writes[0].size = 0  # PopART adds the rows straight into the table
        in_place = reads if operator.in_place and writes else []
        return Step(
            part.forward,
            kernels,
            reads,
            writes,
            [b for b in in_place if b.size == writes[0].size],
            True,
        )


def _on_device(node: ir.Node) -> list[ir.Value]:
    role = OPERATORS[node.op_type].role
    return [
        v for i, v in enumerate(node.inputs) if v and role(i) not in (STATIC_INTS, STATIC_FLOATS)
    ]


def _body_bytes(loop: ir.Node) -> int:
    """The body's own copies of its inputs and outputs, and the peak of its other values."""
    body = body_of(loop)
    steps = Steps(body)
    live, peak = set(steps.outputs), 0
    for step in reversed(steps.forward):
        live.update(step.reads, step.writes)
        peak = max(peak, sum(b.size for b in live.difference(steps.inputs) if not b.is_weight))
        live.difference_update(step.writes)
    return peak + sum(map(nbytes, (*body.inputs, *body.outputs)))
