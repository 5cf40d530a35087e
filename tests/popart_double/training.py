"""The double's training session.

A micro-batch's loss and gradients come from the package's own autodiff. Accumulation, replicas,
running statistics and the optimizers follow PopART's source.
"""

import functools

import numpy as np
import onnx_ir as ir

from ipu_bridge.autodiff.backward import differentiate
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.runtime.simulator.stochastic import StochasticWatch
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from tests.popart_double.optimizers import Optimizer
from tests.popart_double.session import Session, need, view

GRADIENT = "Gradient___"


class TrainingSession(Session):
    def __init__(self, machine, model, flow, device, options, loss, optimizer, patterns):
        self.loss, self.optimizer = loss, optimizer
        self.is_distributed = options["enableDistributedReplicatedGraphs"]
        self.accumulation = options["accumulationFactor"]
        self.replicas = options["replicatedGraphCount"]
        everywhere = options["globalReplicationFactor"] if self.is_distributed else self.replicas
        is_mean = options["accumulationAndReplicationReductionType"] == "Mean"
        divisor = self.accumulation * everywhere if is_mean else 1
        is_running = options["meanAccumulationAndReplicationReductionStrategy"] == "Running"
        self.running_divisor, self.post_divisor = (divisor, 1) if is_running else (1, divisor)
        is_serial = options["accumulateOuterFragmentSettings.schedule"] == "Serial"
        need(
            not (optimizer[2] and options["enablePipelining"] and is_serial),
            "Incompatible accumulateOuterFragmentSchedule used with gradient clipping",
        )
        super().__init__(machine, model, flow, device, options)
        is_stochastic = options["enableStochasticRounding"]
        self.micro_batch = _MicroBatch(self.graph, self.anchors, self.updates, is_stochastic)
        for name in self.micro_batch.trained:
            self.host |= Optimizer(optimizer, self.post_divisor).first_state(name, self.host[name])
        # The Add that replaces a Sum of two norms loses its execution context.
        sums_two_norms = optimizer[2] and len(self.micro_batch.trained) == 2
        need(
            not (sums_two_norms and self.accumulation > 1 and patterns.get("SumToAdd", True)),
            "there is a cycle in the Graph",
        )

    def info(self, name):
        if name.startswith(GRADIENT):
            need(name.removeprefix(GRADIENT) in self.micro_batch.trained, f"No Ir::Tensor '{name}'")
        return super().info(name.removeprefix(GRADIENT))

    def update_optimizer(self, optimizer):
        old, new = (Optimizer(fields, 1).compiled_in() for fields in (self.optimizer, optimizer))
        need(old == new, "New optimizer is not a valid replacement.")
        self.optimizer = optimizer

    def _compute(self, outputs):
        """Buffers are laid out [batches per step, accumulation, replicas]."""
        size = self.accumulation * self.replicas
        for first in range(0, self.count, size):
            self._update(range(first, first + size), outputs)

    def _update(self, indices, outputs):
        """Each replica has its own statistics and state. The host only sees the first one's."""
        optimizer, sums = Optimizer(self.optimizer, self.post_divisor), {}
        for index in indices:
            inputs = {name: x.reshape(self.count, -1)[index] for name, x in self.inputs.items()}
            own = self.by_replica[index % self.replicas]
            anchored, gradients, updated = self.micro_batch.run(
                inputs, self.on_device | own, optimizer.ls, [*self.seeds[-1:], index]
            )
            anchored |= {GRADIENT + name: gradient for name, gradient in gradients.items()}
            for name, buffer in outputs.items():
                view(buffer).reshape(self.count, -1)[index] = anchored[name].ravel()
            sums = {name: sums.get(name, 0) + gradient for name, gradient in gradients.items()}
            own |= updated
        self.on_device |= self.by_replica[0]
        if self.is_distributed:
            sums = self.machine.popdist.all_reduce(sums)
        reduced = {name: total / self.running_divisor for name, total in sums.items()}
        with np.errstate(all="ignore"):
            updated = optimizer.updated(self.on_device, reduced)
        self.on_device |= {name: np.asarray(x, np.float32) for name, x in updated.items()}

    def weights_from_host(self):
        super().weights_from_host()
        self.by_replica = [{} for _ in range(self.replicas)]


class _MicroBatch:
    """The forward and backward pass of one replica."""

    def __init__(self, graph, anchors, updates, is_stochastic):
        """The first of the `anchors` is the loss. `updates` has the new value of each state."""
        self.graph, self.is_stochastic = graph.clone(), is_stochastic
        values = ir.convenience.create_value_mapping(self.graph)
        self.anchors = {name: values[name] for name in anchors if not name.startswith(GRADIENT)}
        self.updates = {name: values[value.name] for name, value in updates.items()}
        for node in [node for node in self.graph if node.op_type == "Constant"]:
            value, tensor = node.outputs[0], node.attributes["value"].value
            value.const_value, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
            self.graph.remove(node)
        self.variables = list(self.graph.initializers.values())
        for value in self.variables:
            value.const_value = None
        loss = values[anchors[0]]
        self.seed = new_value(np.dtype("f4"), dims(loss))
        are_floats = all(value.dtype.is_floating_point() for value in self.variables)
        need(are_floats, "Currently only floating point variable tensors are updatable")
        self.backward = differentiate(self.graph, {loss: self.seed}, self.variables)
        self.trained = [value.name for value in self.backward.gradients]
        need(self.updates.keys().isdisjoint(self.trained), "the optimizer updates a state too")

    @functools.cached_property
    def _loaded(self):
        translation = TrainingTranslation(StochasticWatch(set()) if self.is_stochastic else None)
        feeds = {v: translation.input(v) for v in [*self.graph.inputs, *self.variables, self.seed]}
        for node in [*self.graph, *self.backward.nodes]:
            translation.node(node)
        statistics = {old.name: translation.result(v) for old, v in translation.updated.items()}
        wanted = [
            {name: translation.output(value) for name, value in self.anchors.items()},
            {w.name: translation.result(value) for w, value in self.backward.gradients.items()},
            {name: translation.output(value) for name, value in self.updates.items()} | statistics,
        ]
        return translation, feeds, wanted, translation.out.session()

    def run(self, inputs, variables, loss_scale, seeds):
        """The anchors, the scaled gradients, and the new state and statistics."""
        translation, names, wanted, session = self._loaded
        feeds = translation.masks(seeds)
        for value in self.graph.inputs:  # one that nothing reads is not streamed
            unread = np.zeros(dims(value), value.dtype.numpy())
            data = inputs.get(value.name, unread).reshape(dims(value))
            feeds[names[value]] = data
        feeds |= {names[value]: variables[value.name] for value in self.variables}
        feeds[names[self.seed]] = np.full(dims(self.seed), loss_scale, np.float32)
        results = iter(session.run([name for group in wanted for name in group.values()], feeds))
        return [{name: next(results) for name in group} for group in wanted]
