"""The double's inference session."""

import ctypes
import math

import numpy as np
import onnx
import onnx_ir as ir

from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import OPERATORS
from ipu_bridge.dialect.operators.record import KernelKind
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.runtime.simulator.translation import Translation
from tests.popart_double import engine_cache

DTYPES = [np.dtype(name) for name in ["?", "i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"]]


def view(buffer):
    address, code, shape = buffer
    memory = (ctypes.c_char * (math.prod(shape) * DTYPES[code].itemsize)).from_address(address)
    return np.frombuffer(memory, DTYPES[code]).reshape(shape)


def need(condition, message):
    if not condition:
        raise ValueError(message)


def as_scatter_elements(node):
    """ScatterReduce without a reduction takes one index for each row of a matrix."""
    (updates, indices, x), attributes = node.inputs, node.attributes
    need(attributes["axis"].value == 0 and attributes["axis_size"].value == dims(x)[0], "bad axis")
    is_vector = dims(updates) == (*dims(indices), dims(x)[1]) and dims(indices) != (1,)
    need(is_vector, "Partial broadcasting of indices is not currently supported.")
    g = Builder(node.graph)
    g.move_before(node)
    everywhere = g.expand(g.unsqueeze(indices, [1]), dims(updates))
    (result,) = g.emit(
        "ScatterElements", [x, everywhere, updates], {"axis": 0}, [(dtype(x), dims(x))]
    )
    node.outputs[0].replace_all_uses_with(result)
    node.graph.remove(node, safe=True)


class Session:
    loss = None

    def __init__(self, machine, model, flow, device, options):
        self.machine, self.device, self.options, self.calls = machine, device, options, []
        self.proto = onnx.ModelProto.FromString(model)
        self.cache_entry = engine_cache.entry(self.proto, flow, device, options, bool(self.loss))
        self.is_from_cache = bool(self.cache_entry and self.cache_entry.exists())
        if self.is_from_cache:
            has_variables = self.loss or not options["constantWeights"]
            self.proto = engine_cache.restored(self.cache_entry, self.proto, has_variables)
        self.batches, self.anchors, self.anchor_type = flow
        self.seeds, self.streamed_bytes = [], 0
        self.graph = ir.from_proto(self.proto).graph
        for node in [node for node in self.graph if node.op_type == "ScatterReduce"]:
            if node.attributes["reduction"].value == "none":
                as_scatter_elements(node)
        self.values = ir.convenience.create_value_mapping(self.graph)
        self.host, self.on_device = self._variables(), None
        self.updates = self._take_updates()
        self.pruned = self._pruned()
        need(self.anchors, "User must specify an anchor tensor when doing inference.")
        self._check_options(options)
        self._check_overlap(options)

    def _variables(self):
        if self.loss is None and self.options["constantWeights"]:
            return {}
        return {name: v.const_value.numpy().copy() for name, v in self.graph.initializers.items()}

    def _take_updates(self):
        """The value that each variable gets after a micro-batch, as PopART's preparation has it."""

        def ipu(node):
            return node.attributes.get_int("__ipu_number")

        def is_view_of_a_variable(value):
            node = value.producer()
            if node is None or node.op_type == "Constant":
                return value.name in self.host
            is_view = OPERATORS[node.op_type].kernel is KernelKind.VIEW
            return is_view and any(map(is_view_of_a_variable, filter(None, node.inputs)))

        updates = {}
        for node in [node for node in self.graph if node.op_type == "CopyVarUpdate"]:
            variable, new = node.inputs
            need(not is_view_of_a_variable(new), "updates run in any order, so this is a race")
            first_reader = next(reader for reader in self.graph if variable in reader.inputs)
            # PopART drops the others without a word.
            if self.host and ipu(node) == ipu(first_reader):
                updates[variable.name] = new
            # Its result is the variable, once that holds the new value.
            node.outputs[0].replace_all_uses_with(new, replace_graph_outputs=True)
            self.values[node.outputs[0].name] = new
            self.graph.remove(node, safe=True)
        return updates

    def _pruned(self):
        """The inputs and initializers that no anchor or update depends on."""
        live = {*map(self.values.get, [*self.anchors, *self.updates]), *self.updates.values()}
        for node in reversed(self.graph):
            if not live.isdisjoint(node.outputs):
                inner = ir.traversal.RecursiveGraphIterator
                bodies = [
                    a.value for a in node.attributes.values() if isinstance(a.value, ir.Graph)
                ]
                for reader in (node, *(n for body in bodies for n in inner(body))):
                    live.update(reader.inputs)
        return {v.name for v in {*self.graph.inputs, *self.graph.initializers.values()} - live}

    def _check_options(self, options):
        marks = {
            n.attributes["__ipu_number"].value for n in self.graph if "__ipu_number" in n.attributes
        }
        replicas, accumulation = options["replicatedGraphCount"], options["accumulationFactor"]
        need(options["enableReplicatedGraphs"] == (replicas > 1), "replication is inconsistent")
        need(options["enableGradientAccumulation"] or accumulation == 1, "accumulation is off")
        if options["virtualGraphMode"] == "Manual":
            need(marks and max(marks) < self.device.ipus / replicas, "bad virtual graphs")
        else:
            need(self.device.ipus == replicas, "there must be one IPU for each replica")
        if options["enablePipelining"]:
            in_flight = accumulation if self.loss else self.batches
            need(2 <= len(marks) <= in_flight, "too few micro-batches for the pipeline")
        need(not (self.device.model_options and options["enableEngineCaching"]), "no cache here")
        self.count = self.batches * accumulation * replicas

    def _check_overlap(self, options):
        """What PopART's preparation and lowering refuse, or get wrong."""
        marks = {entry.key: entry.value for entry in self.proto.metadata_props}
        self.overlapped_inputs = [
            value.name
            for value in self.graph.inputs
            if marks.get(f"__tile_set/{value.name}") == "1"
            and marks.get(f"__exchange_strategy/{value.name}") == "1"
        ]
        if not self.overlapped_inputs and "Overlap" not in self.anchor_type:
            return
        is_explicit = options["useHostCopyOps"] and options["enableExplicitMainLoops"]
        need(is_explicit and options["virtualGraphMode"] != "Off", "overlap needs other options")
        need(options["numIOTiles"] >= 32 and options["numIOTiles"] % 2 == 0, "bad IO tiles")
        need(options["virtualGraphMode"] != "Manual", "overlap fails for most sharded graphs")
        need(all(node.op_type != "Loop" for node in self.graph), "Could not work out tensor data")
        need(not self.updates, "explicit loops do not delay updates")

    def has_info(self, name):
        is_known = name in self.host or name in self.values
        return is_known and name.rpartition("___")[2] not in self.pruned

    def info(self, name):
        need(self.has_info(name), f"No Ir::Tensor with TensorId '{name}'")
        if name in self.host:
            return DTYPES.index(self.host[name].dtype), self.host[name].shape
        return DTYPES.index(dtype(self.values[name])), dims(self.values[name])

    def prepare(self):
        self.was_compiled_attached = any(d.attached for d in self.machine.devices)
        if self.cache_entry and not self.is_from_cache:
            self.cache_entry.parent.mkdir(parents=True, exist_ok=True)
            self.cache_entry.write_bytes(self.proto.SerializeToString())

    def load(self):
        """Loading an engine resets the IPUs, and loses the variables of the one before."""
        need(not self.device.is_offline, "Trying to load an engine on an offline device")
        need("prepare" in self.calls and self.device.attached, "not prepared")
        self.device.loaded, self.device.needs_reset, self.on_device = self, False, None

    def _load(self):
        if self.device.loaded is not self:
            self.load()
        need(not self.device.needs_reset, "the IPU has stopped")

    def weights_from_host(self):
        self._load()
        self.on_device = {name: array.copy() for name, array in self.host.items()}

    def weights_to_host(self):
        self._load()
        self.host = {name: array.copy() for name, array in self.on_device.items()}

    def read_weights(self, buffers):
        for name, buffer in buffers.items():
            view(buffer)[...] = self.host[name]

    def write_weights(self, buffers):
        need(self.loss or not self.options["constantWeights"], "the weights are constant")
        self.host.update({name: view(buffer).copy() for name, buffer in buffers.items()})

    def set_seed(self, seed):
        self.seeds.append(seed)

    def run(self, inputs, outputs):
        self._load()
        need(self.on_device is not None or not self.host, "the weights are not on the device")
        need(set(outputs) == set(self.anchors), "the outputs are not the anchors")
        self.inputs = {name: view(buffer).copy() for name, buffer in inputs.items()}
        for value in (v for v in self.graph.inputs if v.name in self.pruned - inputs.keys()):
            self.inputs[value.name] = np.zeros((self.count, *dims(value)), dtype(value))
        self.addresses = {name: buffer[0] for name, buffer in inputs.items()}
        self.streamed_bytes += sum(view(b).nbytes for b in (*inputs.values(), *outputs.values()))
        self._compute(outputs)

    def _compute(self, outputs):
        for index in range(self.count):
            graph, translation = self._with_constants(), Translation()
            feeds = {
                translation.input(v): self.inputs[v.name].reshape(self.count, *dims(v))[index, ...]
                for v in graph.inputs
            }
            for node in graph:
                translation.node(node)
            wanted = dict.fromkeys([*map(self.values.get, self.anchors), *self.updates.values()])
            names = list(map(translation.output, wanted))
            results = dict(zip(wanted, translation.out.session().run(names, feeds), strict=True))
            for name in self.anchors:
                view(outputs[name]).reshape(self.count, -1)[index] = results[
                    self.values[name]
                ].ravel()
            for name, value in self.updates.items():
                self.on_device[name] = results[value]

    def _with_constants(self):
        for name, array in (self.on_device or {}).items():
            self.values[name].const_value = ir.Tensor(array)
        for node in [node for node in self.graph if node.op_type == "Constant"]:
            value, tensor = node.outputs[0], node.attributes["value"].value
            value.const_value, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
            self.graph.remove(node)
        return self.graph
