"""The double's training session.

A micro-batch's loss and gradients come from the package's own autodiff. Accumulation, replicas,
running statistics and the optimizers follow PopART's source.
"""

import functools

import numpy as np

from ipu_bridge.autodiff.backward import differentiate
from ipu_bridge.dialect.values import dims, new_value
from ipu_bridge.runtime.simulator.training_translation import TrainingTranslation
from tests.popart_double.optimizers import Optimizer
from tests.popart_double.session import Session, need, view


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
        # The Add that replaces a Sum of two norms loses its execution context.
        sums_two_norms = optimizer[2] and len(self.micro_batch.trained) == 2
        need(
            not (sums_two_norms and self.accumulation > 1 and patterns.get("SumToAdd", True)),
            "there is a cycle in the Graph",
        )

    def _variables(self):
        found, optimizer = super()._variables(), Optimizer(self.optimizer, self.post_divisor)
        self.micro_batch = _MicroBatch(self.graph, self.loss)
        for name in self.micro_batch.trained:
            found |= optimizer.first_state(name, found[name])
        return found

    def update_optimizer(self, optimizer):
        need(optimizer[::2] == self.optimizer[::2], "another class of optimizer")
        for key, (value, is_fixed) in self.optimizer[1].items():
            need(not is_fixed or optimizer[1][key][0] == value, f"{key} is constant")
        self.optimizer = optimizer

    def _compute(self, outputs):
        """Each replica has its own statistics, and only the first one's ever reach the host."""
        optimizer = Optimizer(self.optimizer, self.post_divisor)
        losses, sums = view(outputs[self.loss]).reshape(-1), {}
        for index in range(self.count):  # buffers are laid out [accumulation, replicas]
            inputs = {name: x.reshape(self.count, -1)[index] for name, x in self.inputs.items()}
            losses[index], gradients, statistics = self.micro_batch.run(
                inputs, self.on_device, optimizer.ls, [*self.seeds[-1:], index]
            )
            sums = {name: sums.get(name, 0) + gradient for name, gradient in gradients.items()}
            if index % self.replicas == 0:
                self.on_device |= statistics
        if self.is_distributed:
            sums = self.machine.popdist.all_reduce(sums)
        reduced = {name: total / self.running_divisor for name, total in sums.items()}
        with np.errstate(all="ignore"):
            updated = optimizer.updated(self.on_device, reduced)
        self.on_device |= {name: np.asarray(x, np.float32) for name, x in updated.items()}


class _MicroBatch:
    """The forward and backward pass of one replica."""

    def __init__(self, graph, loss):
        self.graph = graph.clone()
        for node in [node for node in self.graph if node.op_type == "Constant"]:
            value, tensor = node.outputs[0], node.attributes["value"].value
            value.const_value, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
            self.graph.remove(node)
        self.variables = list(self.graph.initializers.values())
        for value in self.variables:
            value.const_value = None
        (self.loss,) = (value for value in self.graph.outputs if value.name == loss)
        self.seed = new_value(np.dtype("f4"), dims(self.loss))
        self.backward = differentiate(self.graph, {self.loss: self.seed}, self.variables)
        self.trained = [value.name for value in self.backward.gradients]

    @functools.cached_property
    def _loaded(self):
        translation = TrainingTranslation()
        feeds = {v: translation.input(v) for v in [*self.graph.inputs, *self.variables, self.seed]}
        for node in [*self.graph, *self.backward.nodes]:
            translation.node(node)
        wanted = [self.loss, *self.backward.gradients.values(), *translation.updated.values()]
        results = list(map(translation.result, wanted))
        return translation, feeds, results, translation.out.session()

    def run(self, inputs, variables, loss_scale, seeds):
        """The loss, the scaled gradients and the new statistics."""
        translation, names, wanted, session = self._loaded
        feeds = translation.masks(seeds)
        for value in self.graph.inputs:  # one that nothing reads is not streamed
            unread = np.zeros(dims(value), value.dtype.numpy())
            data = inputs.get(value.name, unread).reshape(dims(value))
            feeds[names[value]] = data
        feeds |= {names[value]: variables[value.name] for value in self.variables}
        feeds[names[self.seed]] = np.full(dims(self.seed), loss_scale, np.float32)
        loss, *results = session.run(wanted, feeds)
        count, statistics = len(self.trained), [value.name for value in translation.updated]
        return (
            loss.item(),
            dict(zip(self.trained, results[:count], strict=True)),
            dict(zip(statistics, results[count:], strict=True)),
        )
